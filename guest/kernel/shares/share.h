/* SPDX-License-Identifier: GPL-2.0 */
/*
 * agentvm's additions to FUSE, for files that the host and other guests use too. They apply only to a mount whose
 * server has accepted FUSE_SHARE_EXTENSIONS. internal/wire/fuselink/extensions.go describes the messages.
 *
 * None of this protects the host. It keeps a well-behaved guest's view of the files right.
 */
#ifndef _FS_FUSE_SHARE_H
#define _FS_FUSE_SHARE_H

#include <linux/filelock.h>
#include <linux/xarray.h>

#define FUSE_SHARE_EXTENSIONS	(1ULL << 63)

#define FUSE_SHARE_BARRIER	58
#define FUSE_SHARE_HOLD		59
#define FUSE_SHARE_COUNT_HOLDS	60
#define FUSE_SHARE_APPEND	61
#define FUSE_SHARE_MERGE	62
#define FUSE_SHARE_WATCH	63

#define FUSE_NOTIFY_SHARE_EVENT	100

/* In fuse_attr.flags */
#define SHARE_ATTR_LIVE		(1U << 31)
#define SHARE_ATTR_NO_ACL	(1U << 30)
#define SHARE_ATTR_BTIME	(1U << 29)
#define SHARE_ATTR_DIOALIGN	(1U << 28)

/* An anonymous device of the kernel's own never gets so high a number. */
#define SHARE_FIRST_MINOR	0xfff00

/* In fuse_lk_in.lk_flags */
#define SHARE_LK_MAPPING	(1U << 31)
/* In fuse_setxattr_in.flags */
#define SHARE_XATTR_CLEAR_SGID	(1U << 30)

struct share_conn {
	bool enabled;
	/* Cached names and attributes that expire before this time are out of date. */
	u64 distrust_until;
	/* The inodes that have a mapping lease, by node ID. */
	struct xarray leased;

	/* Guards the fields below, and opens, held and closed in each inode. */
	spinlock_t lock;
	/* Files that the server still holds although they are closed, oldest first. */
	struct list_head closed;
	unsigned int nr_closed, max_closed;
};

struct share_inode {
	/* The server's last fuse_attr.flags. */
	u32 flags;
	unsigned int opens;
	bool held;
	struct list_head closed;

	/*
	 * Keeps the host's locks in step with this kernel's. It is taken inside mmap_lock and outside page locks, and
	 * is never held while waiting for a file lock or a barrier.
	 */
	struct mutex mutex;
	bool leased, watched;
	/* Set while the lease is newer than the last barrier. */
	atomic_t behind;
	atomic_t mappings;
	/* For each dirty page, a copy from when it was clean. */
	struct xarray twins;
};

struct fuse_attr;
struct fuse_conn;

void share_init_conn(struct share_conn *conn);
void share_init_inode(struct share_inode *si);
void share_evict_inode(struct inode *inode);
int share_call(struct inode *inode, u32 opcode, const void *in, size_t in_size, void *out, size_t out_size);
bool share_is_live(struct inode *inode);
u64 share_now(struct fuse_conn *fc);

void share_take_attr(struct inode *inode, const struct fuse_attr *attr);
int share_finish_stat(struct inode *inode, struct kstat *stat, u32 request_mask, int err);
int share_open(struct inode *inode, struct file *file);
void share_release(struct inode *inode);
ssize_t share_append(struct kiocb *iocb, struct iov_iter *from);
int share_watch(struct inode *inode);
int share_event(struct fuse_conn *fc, const void *message, unsigned int size);

int share_lock(struct file *file, int cmd, struct file_lock *fl);
int share_dir_flock(struct file *file, int cmd, struct file_lock *fl);
int share_take_lease(struct inode *inode);
void share_drop_lease(struct inode *inode);

int share_mmap(struct vm_area_struct *vma);
vm_fault_t share_fault(struct vm_fault *vmf);
void share_note_write(struct page *page, unsigned int offset, size_t size);
int share_writepages(struct address_space *mapping, struct writeback_control *wbc);
int share_launder(struct folio *folio);
void share_flush_mappings(struct fuse_conn *fc);
void share_reload_mappings(struct fuse_conn *fc);
void share_drop_twins(struct inode *inode);

#endif
