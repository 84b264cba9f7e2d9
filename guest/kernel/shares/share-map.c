// SPDX-License-Identifier: GPL-2.0
/*
 * Shared writable mappings of files that others use too. See share.h.
 *
 * Two kernels cannot share a page, so a mapping needs a lease, which keeps out other guests' mappings and everybody's
 * byte locks. Nothing can keep the host from writing, though. So a dirty page goes to the server with its twin, a copy
 * from when it was clean, and the server stores only the bytes that differ.
 */
#include "fuse_i.h"

#include <linux/backing-dev.h>
#include <linux/highmem.h>
#include <linux/pagemap.h>
#include <linux/writeback.h>

/* With their twins, so many pages fill a request. */
#define SHARE_MERGE_PAGES 32

/* Consecutive locked pages, each after its twin. */
struct merge {
	struct { u64 offset, without_twin; } in;
	unsigned int count;
	struct page *pages[2 * SHARE_MERGE_PAGES];
	struct fuse_page_desc descs[2 * SHARE_MERGE_PAGES];
};

static struct merge *new_merge(void)
{
	return kzalloc(sizeof(struct merge), GFP_NOFS | __GFP_NOFAIL);
}

static void add_page(struct merge *m, struct folio *folio)
{
	struct page *twin = xa_erase(&get_fuse_inode(folio->mapping->host)->share.twins, folio->index);
	unsigned int at = 2 * m->count;

	if (!m->count)
		m->in.offset = folio_pos(folio);
	/* A device can dirty a pinned page without a fault. */
	if (!twin)
		m->in.without_twin |= BIT_ULL(m->count);
	m->pages[at] = twin ?: &folio->page;
	m->pages[at + 1] = &folio->page;
	m->descs[at].length = m->descs[at + 1].length = PAGE_SIZE;
	m->count++;
}

/* Sends the pages and empties the batch. They stay locked until the answer, so no later write overtakes them. */
static int send_pages(struct inode *inode, struct merge *m, bool unlock)
{
	struct fuse_args_pages ap = {
		.args = {
			.opcode = FUSE_SHARE_MERGE, .nodeid = get_node_id(inode), .force = true, .nocreds = true,
			.in_pages = true, .in_numargs = 2,
			.in_args = {{ .size = sizeof(m->in), .value = &m->in }, { .size = 2 * m->count * PAGE_SIZE }},
		},
		.pages = m->pages, .descs = m->descs, .num_pages = 2 * m->count,
	};
	int err;

	if (!m->count)
		return 0;
	err = fuse_simple_request(get_fuse_mount(inode), &ap.args);
	mapping_set_error(inode->i_mapping, err);
	fuse_invalidate_attr_mask(inode, FUSE_STATX_MODIFY);
	for (int i = 0; i < ap.num_pages; i += 2) {
		struct folio *folio = page_folio(m->pages[i + 1]);

		if (m->pages[i] != m->pages[i + 1])
			__free_page(m->pages[i]);
		/* This clears the page's dirty tag. */
		folio_start_writeback(folio);
		folio_end_writeback(folio);
		wb_writeout_inc(&inode_to_bdi(inode)->wb);
		if (unlock)
			folio_unlock(folio);
	}
	memset(m, 0, sizeof(*m));
	return err;
}

int share_writepages(struct address_space *mapping, struct writeback_control *wbc)
{
	struct folio *folio = NULL;
	struct merge *m;
	int err = 0, last;

	if (!mapping_tagged(mapping, PAGECACHE_TAG_DIRTY))
		return 0;
	m = new_merge();
	while ((folio = writeback_iter(mapping, wbc, folio, &err))) {
		err = 0;
		if (m->count == SHARE_MERGE_PAGES || folio_pos(folio) != m->in.offset + m->count * PAGE_SIZE)
			err = send_pages(mapping->host, m, true);
		add_page(m, folio);
	}
	last = send_pages(mapping->host, m, true);
	kfree(m);
	return err ?: last;
}

int share_launder(struct folio *folio)
{
	struct merge *m;
	int err;

	if (!folio_clear_dirty_for_io(folio))
		return 0;
	m = new_merge();
	add_page(m, folio);
	err = send_pages(folio->mapping->host, m, false);
	kfree(m);
	return err;
}

/* Truncation leaves the twins of the pages that it discards. */
void share_drop_twins(struct inode *inode)
{
	struct xarray *twins = &get_fuse_inode(inode)->share.twins;
	unsigned long index;
	struct page *twin;

	xa_for_each(twins, index, twin)
		__free_page(twin);
	xa_destroy(twins);
}

static void for_each_leased(struct fuse_conn *fc, int (*apply)(struct address_space *))
{
	for (unsigned long id = 0; ; id++) {
		struct inode *found, *inode = NULL;

		rcu_read_lock();
		found = xa_find(&fc->share.leased, &id, ULONG_MAX, XA_PRESENT);
		if (found)
			inode = igrab(found);
		rcu_read_unlock();
		if (!found)
			return;
		if (inode) {
			/* A failure is recorded in the mapping, for msync and close. */
			apply(inode->i_mapping);
			iput(inode);
		}
	}
}

/* A lock may guard any mapped file, so these follow each lock that the host gets back or grants. */
void share_flush_mappings(struct fuse_conn *fc)
{
	for_each_leased(fc, filemap_fdatawrite);
}

void share_reload_mappings(struct fuse_conn *fc)
{
	for_each_leased(fc, invalidate_inode_pages2);
}

/* write() has put bytes into a locked page, and sends them itself. So they are no change of the mapping's. */
void share_note_write(struct page *page, unsigned int offset, size_t size)
{
	struct page *twin = xa_load(&get_fuse_inode(page->mapping->host)->share.twins, page->index);

	if (twin)
		memcpy_page(twin, offset, page, offset, size);
}

/* Another kernel may have grown the file, and faults trust the cached size. No page may be locked yet. */
static void refresh_size(struct vm_fault *vmf)
{
	struct file *file = vmf->vma->vm_file;
	struct inode *inode = file_inode(file);

	if (share_is_live(inode) && vmf->pgoff >= i_size_read(inode) >> PAGE_SHIFT)
		fuse_update_attributes(inode, file, STATX_SIZE);
}

vm_fault_t share_fault(struct vm_fault *vmf)
{
	refresh_size(vmf);
	return filemap_fault(vmf);
}

static vm_fault_t share_page_mkwrite(struct vm_fault *vmf)
{
	struct inode *inode = file_inode(vmf->vma->vm_file);
	struct xarray *twins = &get_fuse_inode(inode)->share.twins;
	struct page *spare = alloc_page(GFP_KERNEL_ACCOUNT);
	struct folio *folio = page_folio(vmf->page);
	vm_fault_t result = VM_FAULT_LOCKED;

	if (!spare)
		return VM_FAULT_OOM;
	refresh_size(vmf);
	folio_lock(folio);
	if (folio->mapping != inode->i_mapping) {
		result = VM_FAULT_NOPAGE;
	} else if (!folio_test_dirty(folio)) {
		loff_t size = i_size_read(inode);
		struct page *old;

		/* The host may have appended. Growing the file here clears this part of the page, which is no change. */
		if (size < folio_pos(folio) + PAGE_SIZE)
			folio_zero_segment(folio, max_t(loff_t, size - folio_pos(folio), 0), PAGE_SIZE);
		copy_highpage(spare, &folio->page);
		old = xa_store(twins, folio->index, spare, GFP_NOFS);
		if (xa_is_err(old))
			result = VM_FAULT_OOM;
		else
			spare = old;
	}
	if (result != VM_FAULT_LOCKED)
		folio_unlock(folio);
	if (spare)
		__free_page(spare);
	return result;
}

static void share_vma_open(struct vm_area_struct *vma)
{
	atomic_inc(&get_fuse_inode(file_inode(vma->vm_file))->share.mappings);
}

static void share_vma_close(struct vm_area_struct *vma)
{
	struct inode *inode = file_inode(vma->vm_file);

	mapping_set_error(inode->i_mapping, write_inode_now(inode, 1));
	if (atomic_dec_and_test(&get_fuse_inode(inode)->share.mappings))
		share_drop_lease(inode);
}

static int share_mprotect(struct vm_area_struct *vma, unsigned long start, unsigned long end, unsigned long flags)
{
	return flags & VM_WRITE ? share_take_lease(file_inode(vma->vm_file)) : 0;
}

static const struct vm_operations_struct share_vm_ops = {
	.open		= share_vma_open,
	.close		= share_vma_close,
	.mprotect	= share_mprotect,
	.fault		= share_fault,
	.map_pages	= filemap_map_pages,
	.page_mkwrite	= share_page_mkwrite,
};

/* Sets up a shared mapping of a file that is open for writing. One that only reads needs no lease. */
int share_mmap(struct vm_area_struct *vma)
{
	int err;

	share_vma_open(vma);
	err = share_mprotect(vma, vma->vm_start, vma->vm_end, vma->vm_flags);
	if (err)
		share_vma_close(vma);
	else
		vma->vm_ops = &share_vm_ops;
	return err;
}
