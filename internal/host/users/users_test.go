package users

import "testing"

func TestSetsInOneProcessShareNoUID(t *testing.T) {
	var held []Set
	for range 100 {
		s, release := Reserve()
		defer release()
		for _, other := range held {
			for _, role := range []Role{VMM, FileServer, Anchor, Gateway} {
				if uid := s.UID(role); other.Contains(uid) || !s.Contains(uid) {
					t.Fatalf("uid %d of set %d is not that set's alone: set %d is reserved too", uid, s, other)
				}
			}
		}
		held = append(held, s)
	}
}
