/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the agent needs from ext4 to write a disk's files back to the host: see agent/writeback.
 *
 * fanotify reports most changes, but not those made by a mapping, by asynchronous I/O or by a splice through overlayfs. Nor does
 * it say which part of a large file has changed, or whether a file is still open for writing.
 */
#ifndef _EXT4_CHANGES_H
#define _EXT4_CHANGES_H

#include "unseen.h"

#define CHANGES_BITS 32768
#define CHANGES_MIN_SHIFT 16

struct ext4_changes {
	/* Each bit stands for 1 << shift bytes. Zero means that the changes are unknown. */
	__u64 shift;
	unsigned long chunks[BITS_TO_LONGS(CHANGES_BITS)];
};

/*
 * Marks the inode as seen, and returns the flags below. Given a pointer, it also copies out the chunks that have changed
 * since the last such call, and starts a new record.
 */
#define EXT4_IOC_TAKE_CHANGES _IO('f', 200)
#define CHANGES_OPEN_FOR_WRITING 1
/* Events may carry a name that the file no longer has. overlayfs keeps using the name under which it first saw a file. */
#define CHANGES_STALE_NAME 2
#define CHANGES_WAS_CLOSED 4

long ext4_changes_take(struct inode *inode, void __user *to);
void ext4_changes_note(struct inode *inode, loff_t start, loff_t end);
void ext4_changes_forget(struct inode *inode);
ssize_t ext4_changes_wrote(struct kiocb *iocb, ssize_t written);
vm_fault_t ext4_changes_page_mkwrite(struct vm_fault *vmf);
ssize_t ext4_changes_splice_write(struct pipe_inode_info *pipe, struct file *out, loff_t *pos, size_t length, unsigned int flags);
long ext4_changes_fallocate(struct file *file, int mode, loff_t offset, loff_t length);
int ext4_changes_setattr(struct mnt_idmap *idmap, struct dentry *dentry, struct iattr *attr);

#endif
