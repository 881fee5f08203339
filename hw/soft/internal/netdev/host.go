// Package netdev reads the interfaces, neighbours and routes of one network namespace
// through netlink. [Host.Watch] reports each change of an interface to a callback.
package netdev

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"go.uber.org/atomic"
	"golang.org/x/sys/unix"
)

// A Host is the network namespace of the thread that opened it. Its methods work
// on that namespace from any thread.
type Host struct {
	namespace *os.File // nil without /proc
	netlink   *netlink.Handle
	// routeNetlink serves LookupRoute, which must not wait for another request's dump.
	routeNetlink *netlink.Handle
	routeVersion atomic.Uint64
	changes      *os.File      // receives netlink notifications
	watcherDone  chan struct{} // closed when the goroutine of Watch has exited
}

const threadNamespace = "/proc/thread-self/ns/net"

// Open returns the calling thread's namespace. It subscribes to notifications immediately,
// so that no change is missed between a first read and [Host.Watch].
func Open() (*Host, error) {
	changes, err := subscribe()
	if err != nil {
		return nil, fmt.Errorf("netlink: %w", err)
	}
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("netlink: %w", err), changes.Close())
	}
	routeHandle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		handle.Close()
		return nil, errors.Join(fmt.Errorf("netlink: %w", err), changes.Close())
	}
	h := &Host{netlink: handle, routeNetlink: routeHandle, changes: changes}
	h.namespace, _ = os.Open(threadNamespace)
	return h, nil
}

// Do runs f on a thread in the namespace, as creating a socket requires.
func (h *Host) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if h.namespace == nil || h.isCurrent() {
		return f()
	}
	result := make(chan error)
	go func() { result <- h.runInNamespace(f) }()
	return <-result
}

// runInNamespace must run on its own goroutine. If the thread's namespace cannot be
// restored, the thread stays locked and exits with that goroutine.
func (h *Host) runInNamespace(f func() error) error {
	runtime.LockOSThread()
	restore, err := h.enterNamespace()
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter the port's network namespace: %w", err)
	}
	defer func() {
		if restore() == nil {
			runtime.UnlockOSThread()
		}
	}()
	return f()
}

func (h *Host) enterNamespace() (restore func() error, err error) {
	if h.isCurrent() {
		return func() error { return nil }, nil // setns would need a privilege.
	}
	original, err := os.Open(threadNamespace)
	if err != nil {
		return nil, err
	}
	if err := setns(h.namespace); err != nil {
		return nil, errors.Join(err, original.Close())
	}
	return func() error { return errors.Join(setns(original), original.Close()) }, nil
}

// isCurrent reports whether the calling thread is in the namespace.
func (h *Host) isCurrent() bool {
	current, currentErr := os.Stat(threadNamespace)
	target, targetErr := h.namespace.Stat()
	return currentErr == nil && targetErr == nil && os.SameFile(current, target)
}

func setns(namespace *os.File) error { return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET) }

// Close stops Watch, and waits for a running call of its update function to return.
func (h *Host) Close() {
	_ = h.changes.Close()
	if h.watcherDone != nil {
		<-h.watcherDone
	}
	h.netlink.Close()
	h.routeNetlink.Close()
	if h.namespace != nil {
		_ = h.namespace.Close()
	}
}
