/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A new ext4 inode is unseen until the agent first asks about it. The agent reads a new directory in full, so it needs no event for
 * an unseen file in an unseen directory, and most of an unpacked tree causes none. Only marks on a whole filesystem are affected.
 */
#ifndef _EXT4_UNSEEN_H
#define _EXT4_UNSEEN_H

#define S_UNSEEN (1 << 30)
#define IS_UNSEEN(inode) ((inode) && READ_ONCE((inode)->i_flags) & S_UNSEEN)

/* A writer has closed the file since the agent last asked about it. The event may have been dropped, or be under another name. */
#define S_CLOSED (1 << 29)

#endif
