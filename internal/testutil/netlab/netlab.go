// Package netlab creates virtual hosts for tests: network namespaces joined by veth pairs.
// The namespaces are unnamed, so the kernel removes them when the test process exits, even
// abnormally. Every function fails the test on an error.
package netlab

import (
	"errors"
	"net/netip"
	"os"
	"runtime"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// A Host is a network namespace with its loopback interface up.
type Host struct {
	// Netlink configures the host, from any goroutine.
	Netlink *netlink.Handle

	tb testing.TB
	ns netns.NsHandle
}

// NewHost creates a host that exists until the test ends. It requires root.
func NewHost(tb testing.TB) *Host {
	tb.Helper()
	h := &Host{tb: tb}
	err := h.runInNamespace(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() { h.ns = assert.Must(netns.Get())(tb) })
	assert.SkipUnless(tb, "root, to make network namespaces", !errors.Is(err, unix.EPERM))
	assert.OK(tb, err)
	tb.Cleanup(func() { assert.OK(tb, h.ns.Close()) })

	h.Do(func() {
		h.Netlink = assert.Must(netlink.NewHandle(unix.NETLINK_ROUTE))(tb)
		tb.Cleanup(h.Netlink.Close)
		// Link-local addresses are then usable as soon as they appear.
		assert.OK(tb, os.WriteFile("/proc/sys/net/ipv6/conf/default/accept_dad", []byte("0"), 0))
	})
	assert.OK(tb, h.Netlink.LinkSetUp(h.Link("lo")))
	return h
}

// Do calls f on the caller's goroutine, in the host's namespace. Sockets that f opens stay
// in that namespace. Goroutines that f starts run outside it.
func (h *Host) Do(f func()) {
	h.tb.Helper()
	assert.OK(h.tb, h.runInNamespace(func() error { return netns.Set(h.ns) }, f))
}

// runInNamespace moves the thread to another namespace with enter, calls f, and restores it.
func (h *Host) runInNamespace(enter func() error, f func()) error {
	runtime.LockOSThread()
	original := assert.Must(netns.Get())(h.tb)
	if err := enter(); err != nil {
		runtime.UnlockOSThread()
		return errors.Join(err, original.Close())
	}
	defer func() {
		// On failure the thread stays locked, and exits with the goroutine.
		assert.OK(h.tb, errors.Join(netns.Set(original), original.Close()))
		runtime.UnlockOSThread()
	}()
	f()
	return nil
}

// Link returns the current state of an interface.
func (h *Host) Link(name string) netlink.Link {
	h.tb.Helper()
	return assert.Must(h.Netlink.LinkByName(name))(h.tb)
}

// AddAddr adds an address, such as "10.0.0.1/24", and waits until it is usable.
func (h *Host) AddAddr(name, prefix string) {
	h.tb.Helper()
	addr := assert.Must(netlink.ParseAddr(prefix))(h.tb)
	addr.Flags = unix.IFA_F_NODAD
	assert.OK(h.tb, h.Netlink.AddrAdd(h.Link(name), addr))
	// The kernel adds the local route of an IPv6 address a moment later.
	assert.WaitUntil(h.tb, "the route to "+prefix, func() bool {
		routes, err := h.Netlink.RouteGet(addr.IP)
		return err == nil && routes[0].Type == unix.RTN_LOCAL
	})
}

// An Interface is one interface of a veth pair.
type Interface struct {
	*Host
	Name  string
	MTU   int
	Addrs []string // with prefix lengths
}

// Addr returns e.Addrs[i] without its prefix length.
func (e Interface) Addr(i int) netip.Addr { return netip.MustParsePrefix(e.Addrs[i]).Addr() }

// AddVethPair creates a veth pair, and returns once it carries packets.
func AddVethPair(tb testing.TB, a, b Interface) {
	tb.Helper()
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = a.Name, b.Name, netlink.NsFd(b.ns)
	assert.OK(tb, a.Netlink.LinkAdd(veth))
	for _, e := range []Interface{a, b} {
		assert.OK(tb, e.Netlink.LinkSetMTU(e.Link(e.Name), e.MTU))
		assert.OK(tb, e.Netlink.LinkSetUp(e.Link(e.Name)))
	}
	for _, e := range []Interface{a, b} {
		assert.WaitUntil(tb, "a carrier on "+e.Name, func() bool { return e.Link(e.Name).Attrs().OperState == netlink.OperUp })
		for _, prefix := range e.Addrs {
			e.AddAddr(e.Name, prefix)
		}
	}
}

// Indexes of the addresses that [Pair] gives each end.
const (
	IPv4 = iota
	IPv6
)

// NewHostPair creates two hosts and joins them. The interface of each is named eth0.
func NewHostPair(tb testing.TB, mtu int) (a, b Interface) {
	tb.Helper()
	a = Interface{NewHost(tb), "eth0", mtu, []string{IPv4: "10.78.0.1/24", IPv6: "fd78::1/64"}}
	b = Interface{NewHost(tb), "eth0", mtu, []string{IPv4: "10.78.0.2/24", IPv6: "fd78::2/64"}}
	AddVethPair(tb, a, b)
	return a, b
}
