package process

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// A mapping is a line of /proc/PID/maps that names a memfd.
type mapping struct {
	start, inode      uint64
	permissions, name string
}

func (c *child) listMappings() (all []mapping) {
	c.t.Helper()
	for line := range strings.Lines(string(assert.Must(os.ReadFile(fmt.Sprintf("/proc/%d/maps", c.cmd.Process.Pid)))(c.t))) {
		if strings.Contains(line, "/memfd:") {
			var m mapping
			var unused string
			assert.Must(fmt.Sscanf(line, "%x-%s %s %s %s %d %s", &m.start, &unused, &m.permissions, &unused, &unused, &m.inode, &m.name))(c.t)
			all = append(all, m)
		}
	}
	return all
}

// findInode returns the inode of the memfd behind one of the child's own regions.
func (c *child) findInode(region hw.Remote) uint64 {
	c.t.Helper()
	all := c.listMappings()
	i := slices.IndexFunc(all, func(m mapping) bool { return m.start == region.Addr })
	if i < 0 {
		c.t.Fatalf("no mapping at %#x", region.Addr)
	}
	return all[i].inode
}

// listRegions returns the permissions, by inode, of the child's memfd mappings other than
// sessions.
func (c *child) listRegions() map[uint64]string {
	c.t.Helper()
	permissions := map[uint64]string{}
	for _, m := range c.listMappings() {
		if m.name != "/memfd:dpeng-session" {
			permissions[m.inode] = m.permissions
		}
	}
	return permissions
}

// waitForMapping waits until the child maps inode with these permissions; "" means
// unmapped.
func (c *child) waitForMapping(inode uint64, permissions string) {
	c.t.Helper()
	assert.WaitUntil(c.t, fmt.Sprintf("a region's permissions to be %q", permissions), func() bool { return c.listRegions()[inode] == permissions })
}

func TestPeerMapsOnlyWhatItMayUse(t *testing.T) {
	const size = 64 << 10
	peer, owner := connectChildren(t, options{})
	alloc := func(access hw.Access, otherDomain bool) hw.Remote {
		return owner.register(Region{Data: make([]byte, size), Access: access, InOtherDomain: otherDomain})
	}
	var (
		own          = peer.registerZeroed(size)
		written      = alloc(hw.FullAccess, false)
		read         = alloc(hw.LocalWrite|hw.RemoteRead, false)
		sent         = alloc(hw.LocalWrite, false)
		deregistered = alloc(hw.FullAccess, false)
		otherDomain  = alloc(hw.FullAccess, true)
		_            = alloc(hw.FullAccess, false) // never used
	)
	makeSingleRequest := func(op hw.Opcode, local, remote hw.Remote) Stream {
		return Stream{Op: op, Local: local, Remote: remote, Size: size, Count: 1}
	}

	peer.runStream(makeSingleRequest(hw.OpWrite, own, written))
	peer.runStream(makeSingleRequest(hw.OpRead, own, read))
	peer.startStream(makeSingleRequest(hw.OpRecv, own, hw.Remote{}))
	owner.runStream(makeSingleRequest(hw.OpSend, sent, hw.Remote{}))
	peer.waitForStream()
	peer.runStream(makeSingleRequest(hw.OpWrite, own, deregistered))
	peer.waitForMapping(owner.findInode(deregistered), "rw-s")
	peer.startStream(makeSingleRequest(hw.OpWrite, own, otherDomain))
	assert.Equal(t, "a write to another domain", peer.waitForStream().Failure, hw.RemoteAccessError)

	// Region offers and revocations are delivered in order, so no offer is in flight after
	// this revocation.
	call[None](owner, "Deregister", deregistered)
	peer.waitForMapping(owner.findInode(deregistered), "")
	assert.Equal(t, "the peer's regions", peer.listRegions(), map[uint64]string{
		peer.findInode(own):      "rw-s",
		owner.findInode(written): "rw-s",
		owner.findInode(read):    "r--s",
		owner.findInode(sent):    "r--s",
	})
	if sessions := len(peer.listMappings()) - len(peer.listRegions()); sessions < 1 || sessions > 2 {
		t.Errorf("the peer maps %d sessions, expected one for each side that dialed", sessions)
	}

	call[StreamStats](owner, "Close", None{})
	assert.WaitUntil(t, "the peer to unmap all but its own region", func() bool { return len(peer.listMappings()) == 1 })
}
