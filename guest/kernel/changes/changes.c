// SPDX-License-Identifier: GPL-2.0
/* See changes.h. A change is noted after it has been made, and before it is reported. inode->i_lock guards i_changes. */
#include <linux/fsnotify.h>
#include <linux/pagemap.h>
#include <linux/sched/mm.h>
#include <linux/splice.h>
#include "ext4.h"

/* Doubles the size of a chunk. */
static void coarsen(struct ext4_changes *changes)
{
	unsigned int bit;

	for_each_set_bit(bit, changes->chunks, CHANGES_BITS) {
		__clear_bit(bit, changes->chunks);
		__set_bit(bit / 2, changes->chunks);
	}
	changes->shift++;
}

void ext4_changes_note(struct inode *inode, loff_t start, loff_t end)
{
	struct ext4_changes *changes;

	if (start >= end)
		return;
	spin_lock(&inode->i_lock);
	changes = EXT4_I(inode)->i_changes;
	if (changes) {
		while ((end - 1) >> changes->shift >= CHANGES_BITS)
			coarsen(changes);
		start >>= changes->shift;
		bitmap_set(changes->chunks, start, ((end - 1) >> changes->shift) - start + 1);
	}
	spin_unlock(&inode->i_lock);
}

static struct ext4_changes *replace(struct inode *inode, struct ext4_changes *changes)
{
	spin_lock(&inode->i_lock);
	swap(changes, EXT4_I(inode)->i_changes);
	spin_unlock(&inode->i_lock);
	return changes;
}

void ext4_changes_forget(struct inode *inode)
{
	kfree(replace(inode, NULL));
}

static bool has_stale_name(struct inode *inode)
{
	struct dentry *name;
	bool stale = false;

	spin_lock(&inode->i_lock);
	hlist_for_each_entry(name, &inode->i_dentry, d_u.d_alias)
		stale |= d_unlinked(name);
	spin_unlock(&inode->i_lock);
	return stale;
}

long ext4_changes_take(struct inode *inode, void __user *to)
{
	struct ext4_changes *changes;
	bool fault = false, closed = false;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (READ_ONCE(inode->i_flags) & (S_UNSEEN | S_CLOSED)) {
		inode_lock(inode);
		closed = inode->i_flags & S_CLOSED;
		inode_set_flags(inode, 0, S_UNSEEN | (closed ? S_CLOSED : 0));
		inode_unlock(inode);
	}
	if (to) {
		changes = kzalloc(sizeof(*changes), GFP_KERNEL);
		if (changes)
			changes->shift = CHANGES_MIN_SHIFT;
		changes = replace(inode, changes);
		fault = changes ? copy_to_user(to, changes, sizeof(*changes)) : put_user(0, (__u64 __user *)to);
		kfree(changes);
	}
	/* Cleaning a page makes its mappings read-only, so that the next store to it is noted. */
	if (mapping_writably_mapped(inode->i_mapping))
		filemap_fdatawrite(inode->i_mapping);
	if (fault)
		return -EFAULT;
	return (inode_is_open_for_write(inode) ? CHANGES_OPEN_FOR_WRITING : 0) | (closed ? CHANGES_WAS_CLOSED : 0) |
	       (inode->i_nlink == 1 && has_stale_name(inode) ? CHANGES_STALE_NAME : 0);
}

ssize_t ext4_changes_wrote(struct kiocb *iocb, ssize_t written)
{
	if (written > 0) {
		ext4_changes_note(file_inode(iocb->ki_filp), iocb->ki_pos - written, iocb->ki_pos);
		if (!is_sync_kiocb(iocb))
			fsnotify_modify(iocb->ki_filp);
	}
	return written;
}

vm_fault_t ext4_changes_page_mkwrite(struct vm_fault *vmf)
{
	vm_fault_t result = ext4_page_mkwrite(vmf);
	struct folio *folio = page_folio(vmf->page);
	unsigned int allocation;

	if (result & VM_FAULT_LOCKED) {
		ext4_changes_note(file_inode(vmf->vma->vm_file), folio_pos(folio), folio_pos(folio) + folio_size(folio));
		allocation = memalloc_nofs_save();
		fsnotify_modify(vmf->vma->vm_file);
		memalloc_nofs_restore(allocation);
	}
	return result;
}

ssize_t ext4_changes_splice_write(struct pipe_inode_info *pipe, struct file *out, loff_t *pos, size_t length, unsigned int flags)
{
	ssize_t written = iter_file_splice_write(pipe, out, pos, length, flags);

	if (written > 0)
		fsnotify_modify(out);
	return written;
}

long ext4_changes_fallocate(struct file *file, int mode, loff_t offset, loff_t length)
{
	long err = ext4_fallocate(file, mode, offset, length);

	if (mode & (FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE))
		ext4_changes_forget(file_inode(file));
	else if (mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
		ext4_changes_note(file_inode(file), offset, offset + length);
	return err;
}

int ext4_changes_setattr(struct mnt_idmap *idmap, struct dentry *dentry, struct iattr *attr)
{
	struct inode *inode = d_inode(dentry);
	loff_t size = i_size_read(inode);
	int err = ext4_setattr(idmap, dentry, attr);

	/* The part that was cut off reads as zeros if the file grows again. */
	ext4_changes_note(inode, i_size_read(inode), size);
	return err;
}
