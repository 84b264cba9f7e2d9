// SPDX-License-Identifier: GPL-2.0
/* Attributes, open files, appends and change events of a share. See share.h. */
#include "fuse_i.h"
#include "../notify/fsnotify.h"

#include <linux/fsnotify.h>
#include <linux/magic.h>
#include <linux/pagemap.h>
#include <linux/uio.h>

/* Programs size their buffers by this, and each write is a round trip. */
#define SHARE_BLKBITS		16
#define SHARE_RELEASE_BATCH	64
#define SHARE_HOLD_WANTS_DATA	1
#define SHARE_APPEND_MORE	1
#define SHARE_EVENTS		(FS_MODIFY | FS_ATTRIB | FS_CLOSE_WRITE | FS_MOVE | FS_CREATE | FS_DELETE | FS_DELETE_SELF | FS_MOVE_SELF)

void share_init_conn(struct share_conn *conn)
{
	xa_init(&conn->leased);
	spin_lock_init(&conn->lock);
	INIT_LIST_HEAD(&conn->closed);
	conn->max_closed = 1024;
}

void share_init_inode(struct share_inode *si)
{
	INIT_LIST_HEAD(&si->closed);
	mutex_init(&si->mutex);
	xa_init(&si->twins);
}

static void unlist_closed(struct share_conn *conn, struct share_inode *si)
{
	if (!list_empty(&si->closed)) {
		list_del_init(&si->closed);
		conn->nr_closed--;
	}
}

/* The FORGET that follows makes the server let go of the file. */
void share_evict_inode(struct inode *inode)
{
	struct share_conn *conn = &get_fuse_conn(inode)->share;

	spin_lock(&conn->lock);
	unlist_closed(conn, &get_fuse_inode(inode)->share);
	spin_unlock(&conn->lock);
	if (get_fuse_inode(inode)->share.leased)
		xa_erase(&conn->leased, get_node_id(inode));
	share_drop_twins(inode);
}

/* No signal cancels the request, because an exiting process must still give back its locks. */
int share_call(struct inode *inode, u32 opcode, const void *in, size_t in_size, void *out, size_t out_size)
{
	struct fuse_args args = {
		.opcode = opcode, .nodeid = get_node_id(inode), .force = true, .nocreds = true,
		.in_numargs = !!in, .in_args = {{ .size = in_size, .value = in }},
		.out_numargs = !!out, .out_args = {{ .size = out_size, .value = out }},
	};

	return fuse_simple_request(get_fuse_mount(inode), &args);
}

bool share_is_live(struct inode *inode)
{
	return READ_ONCE(get_fuse_inode(inode)->share.flags) & SHARE_ATTR_LIVE;
}

/* The time by which a cached name or attribute is judged. */
u64 share_now(struct fuse_conn *fc)
{
	return max(get_jiffies_64(), READ_ONCE(fc->share.distrust_until));
}

void share_take_attr(struct inode *inode, const struct fuse_attr *attr)
{
	struct fuse_inode *fi = get_fuse_inode(inode);

	if (!get_fuse_conn(inode)->share.enabled)
		return;
	WRITE_ONCE(fi->share.flags, attr->flags);
	fi->i_btime = (struct timespec64){ .tv_sec = attr->rdev, .tv_nsec = attr->blksize };
	inode->i_blkbits = SHARE_BLKBITS;
}

static u64 unpack_attributes(u32 bits)
{
	static const u64 attributes[] = {
		STATX_ATTR_COMPRESSED, STATX_ATTR_IMMUTABLE, STATX_ATTR_APPEND,
		STATX_ATTR_NODUMP, STATX_ATTR_ENCRYPTED, STATX_ATTR_VERITY,
	};
	u64 all = 0;

	for (int i = 0; i < ARRAY_SIZE(attributes); i++)
		if (bits & BIT(i))
			all |= attributes[i];
	return all;
}

static u32 unpack_alignment(u32 bits)
{
	return bits & 15 ? 1U << ((bits & 15) - 1) : 0;
}

/* Adds what statx reports beyond stat, unless getting the attributes has failed with err. */
int share_finish_stat(struct inode *inode, struct kstat *stat, u32 request_mask, int err)
{
	struct fuse_inode *fi = get_fuse_inode(inode);
	u32 flags = READ_ONCE(fi->share.flags);

	if (err || !get_fuse_conn(inode)->share.enabled)
		return err;
	stat->blksize = 1 << SHARE_BLKBITS;
	/* find -xdev and rm --one-file-system must stop at a bind. The agent asks for no field, to get the mount's device. */
	if (flags & SHARE_ATTR_LIVE && request_mask)
		stat->dev = MKDEV(0, SHARE_FIRST_MINOR + (flags >> 22 & 63));
	stat->attributes |= unpack_attributes(flags >> 2);
	stat->attributes_mask |= unpack_attributes(flags >> 8);
	if (flags & SHARE_ATTR_BTIME) {
		stat->btime = fi->i_btime;
		stat->result_mask |= STATX_BTIME;
	}
	if (flags & SHARE_ATTR_DIOALIGN && request_mask & STATX_DIOALIGN) {
		stat->dio_mem_align = unpack_alignment(flags >> 14);
		stat->dio_offset_align = unpack_alignment(flags >> 18);
		stat->result_mask |= STATX_DIOALIGN;
	}
	return 0;
}

/* Lets the server close the files that have been closed here the longest, if there are too many. */
static void release_closed(struct inode *any)
{
	struct share_conn *conn = &get_fuse_conn(any)->share;
	struct { s64 change; u64 nodes[SHARE_RELEASE_BATCH]; } in = { .change = -1 };
	int n = 0;

	spin_lock(&conn->lock);
	while (n < SHARE_RELEASE_BATCH && conn->nr_closed) {
		struct fuse_inode *fi = list_first_entry(&conn->closed, struct fuse_inode, share.closed);

		unlist_closed(conn, &fi->share);
		fi->share.held = false;
		in.nodes[n++] = fi->nodeid;
	}
	spin_unlock(&conn->lock);
	share_call(any, FUSE_SHARE_COUNT_HOLDS, &in, (1 + n) * sizeof(u64), NULL, 0);
}

/*
 * The server holds a descriptor of each open file, which then outlives a rename or a removal on the host. It goes on
 * holding a closed one, so that opening that again costs no request. It holds a file that it creates unasked.
 */
int share_open(struct inode *inode, struct file *file)
{
	struct share_conn *conn = &get_fuse_conn(inode)->share;
	struct share_inode *si = &get_fuse_inode(inode)->share;
	u64 flags = 0, max_closed = 0;
	bool held;
	int err = 0;

	if (!conn->enabled)
		return 0;
	spin_lock(&conn->lock);
	si->opens++;
	unlist_closed(conn, si);
	held = si->held;
	spin_unlock(&conn->lock);
	if (held)
		return 0;

	if (READ_ONCE(conn->nr_closed) > READ_ONCE(conn->max_closed))
		release_closed(inode);
	if ((file->f_flags & (O_ACCMODE | O_DIRECT | O_TRUNC)) == O_RDONLY && !inode->i_mapping->nrpages)
		flags = SHARE_HOLD_WANTS_DATA;
	mutex_lock(&si->mutex);
	if (!si->held && !(file->f_mode & FMODE_CREATED))
		err = share_call(inode, FUSE_SHARE_HOLD, &flags, sizeof(flags), &max_closed, sizeof(max_closed));
	spin_lock(&conn->lock);
	si->held |= !err;
	if (max_closed)
		conn->max_closed = max_closed;
	spin_unlock(&conn->lock);
	mutex_unlock(&si->mutex);
	if (err)
		share_release(inode);
	return err;
}

void share_release(struct inode *inode)
{
	struct share_conn *conn = &get_fuse_conn(inode)->share;
	struct share_inode *si = &get_fuse_inode(inode)->share;

	if (!conn->enabled)
		return;
	spin_lock(&conn->lock);
	if (!--si->opens && si->held) {
		list_add_tail(&si->closed, &conn->closed);
		conn->nr_closed++;
	}
	spin_unlock(&conn->lock);
}

/*
 * Sends an append whole. An ordinary write is cut at each page that is not cached, and another kernel's append can
 * land between the pieces. The caller holds the inode's lock.
 */
ssize_t share_append(struct kiocb *iocb, struct iov_iter *from)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	size_t room = min_t(size_t, iov_iter_count(from), get_fuse_conn(inode)->max_write);
	struct { u64 flags; char data[]; } *in = kvmalloc(sizeof(*in) + room, GFP_KERNEL);
	struct { u64 written, end; } out;
	size_t sent = 0, written = 0;
	loff_t end = 0;
	int err;

	if (!in)
		return -ENOMEM;
	do {
		size_t n = copy_from_iter(in->data, room, from);

		in->flags = n == room && iov_iter_count(from) ? SHARE_APPEND_MORE : 0;
		err = share_call(inode, FUSE_SHARE_APPEND, in, sizeof(*in) + n, &out, sizeof(out));
		sent += n;
		/* An end of 0 means that the server has kept the piece, to write it with the rest. */
		if (!err && out.end) {
			written += out.written;
			end = out.end;
			if (written < sent)
				break;
		}
	} while (!err && in->flags);
	kvfree(in);
	iov_iter_revert(from, sent - written);
	if (!written)
		return err ?: -EFAULT;

	invalidate_inode_pages2_range(inode->i_mapping, min_t(loff_t, iocb->ki_pos, end - written) >> PAGE_SHIFT, -1);
	fuse_write_update_attr(inode, end, written);
	iocb->ki_pos = end;
	return written;
}

/* Asks the server for the host's changes to an inode that inotify is about to watch. */
int share_watch(struct inode *inode)
{
	struct share_inode *si;
	int err;

	if (inode->i_sb->s_magic != FUSE_SUPER_MAGIC || !get_fuse_conn(inode)->share.enabled)
		return 0;
	si = &get_fuse_inode(inode)->share;
	if (READ_ONCE(si->watched))
		return 0;
	err = share_call(inode, FUSE_SHARE_WATCH, NULL, 0, NULL, 0);
	if (!err)
		WRITE_ONCE(si->watched, true);
	return err;
}

static void report_overflow(struct inode *inode)
{
	struct fsnotify_mark_connector *marks;
	struct fsnotify_mark *mark;
	int reader = srcu_read_lock(&fsnotify_mark_srcu);

	marks = srcu_dereference(inode->i_fsnotify_marks, &fsnotify_mark_srcu);
	if (marks) {
		spin_lock(&marks->lock);
		hlist_for_each_entry(mark, &marks->list, obj_list)
			if (mark->group->overflow_event)
				fsnotify_queue_overflow(mark->group);
		spin_unlock(&marks->lock);
	}
	srcu_read_unlock(&fsnotify_mark_srcu, reader);
}

/* Raises an event that the server has had from the host's inotify. */
int share_event(struct fuse_conn *fc, const void *message, unsigned int size)
{
	const struct { u64 nodeid; u32 mask, cookie; char name[]; } *event = message;
	struct inode *inode;
	struct qstr name;
	u32 mask;

	if (!fc->share.enabled || size <= sizeof(*event) || event->name[size - sizeof(*event) - 1])
		return -EINVAL;
	name = (struct qstr)QSTR_INIT(event->name, strlen(event->name));
	mask = event->mask & (SHARE_EVENTS | FS_ISDIR);
	down_read(&fc->killsb);
	inode = fuse_ilookup(fc, event->nodeid, NULL);
	if (inode) {
		if (event->mask & FS_Q_OVERFLOW)
			report_overflow(inode);
		else if (mask & FS_DELETE_SELF)
			fsnotify_inoderemove(inode);
		else if (!name.len)
			fsnotify_inode(inode, mask);
		else if (mask & ALL_FSNOTIFY_DIRENT_EVENTS)
			fsnotify(mask, inode, FSNOTIFY_EVENT_INODE, inode, &name, NULL, event->cookie);
		else /* The child may not be cached. The mount's top, which nobody watches, stands in for it. */
			fsnotify(mask | FS_EVENT_ON_CHILD, inode, FSNOTIFY_EVENT_INODE, inode, &name,
				 d_inode(inode->i_sb->s_root), 0);
		iput(inode);
	}
	up_read(&fc->killsb);
	return inode ? 0 : -ENOENT;
}
