package netdev

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

func subscribe() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |
		unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE | unix.RTMGRP_IPV4_RULE | 1<<(unix.RTNLGRP_IPV6_RULE-1)
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "netlink"), nil
}

// A Selector identifies an interface across deletion and re-creation: by Name if that
// is set, and otherwise as the holder of Addr.
type Selector struct {
	Name string
	Addr netip.Addr
}

// Matches reports whether iface exists and has the selector's address, if there is one.
func (s Selector) Matches(iface *Interface) bool {
	return !iface.Deleted && (!s.Addr.IsValid() || iface.Has(s.Addr))
}

const (
	// retryInterval is the delay of an update that its predecessor requested.
	retryInterval = time.Second
	// routeHoldoff is the minimum time between increments of RouteVersion that route
	// notifications cause. It bounds the lookups on a host with a busy routing daemon.
	routeHoldoff = 50 * time.Millisecond
)

// A watcher is the state of the goroutine that Watch starts.
type watcher struct {
	host     *Host
	selector Selector
	current  Interface

	unregistered bool      // current.Index was deleted since the last read, and may have been reused
	retryAt      time.Time // zero if no update is requested

	routesChanged    bool // since the last increment of RouteVersion
	routeHoldoffEnds time.Time
}

// Watch calls update, from one goroutine and until Close, with the state of the selected
// interface after each change. current is its present state. If update returns true, it
// is called again within retryInterval.
//
// A notification only triggers a new read of the whole state, so it does not matter if
// the kernel drops some.
func (h *Host) Watch(selector Selector, current Interface, update func(Interface, error) (retry bool)) {
	h.watcherDone = make(chan struct{})
	w := &watcher{host: h, selector: selector, current: current}
	go func() {
		defer close(h.watcherDone)
		for w.waitForChange() {
			err := w.readState()
			h.routeVersion.Inc() // The kernel removes a link's IPv4 routes without a notification.
			if w.retryAt = (time.Time{}); update(w.current, err) {
				w.retryAt = time.Now().Add(retryInterval)
			}
		}
	}()
}

// readState updates w.current. If no interface matches the selector, it stays with the
// same one, so that a port survives a rename.
func (w *watcher) readState() error {
	h, last := w.host, w.current
	next, err := h.readInterface(h.netlink.LinkByIndex(last.Index))
	if isNotFound(err) {
		next, err = last, nil
		next.Deleted, next.Up, next.Addrs, next.Tentative = true, false, nil, nil
	}
	if err == nil && !w.isSelected(&next) {
		var other Interface
		if w.selector.Name != "" {
			other, err = h.readInterface(h.netlink.LinkByName(w.selector.Name))
		} else {
			other, err = h.findCandidate(w.selector.Addr)
		}
		if isNotFound(err) {
			err = nil
		} else if err == nil && (w.selector.Name != "" || other.Has(w.selector.Addr)) {
			next = other
		}
	}
	if err != nil {
		return err
	}
	if next.Generation = last.Generation; !next.Deleted && (next.Index != last.Index || last.Deleted || w.unregistered) {
		next.Generation++
	}
	w.current, w.unregistered = next, false
	return nil
}

func (w *watcher) isSelected(iface *Interface) bool {
	return w.selector.Matches(iface) && (w.selector.Name == "" || w.selector.Name == iface.Name)
}

// waitForChange returns true when the selected interface may have changed, and false
// after Close. Meanwhile it increments RouteVersion when routes change.
func (w *watcher) waitForChange() bool {
	// Each notification is one datagram. ifinfomsg and ifaddrmsg both start with the
	// family and have the interface index at offset 4. The remainder is discarded.
	var head [unix.SizeofNlMsghdr + 8]byte
	for {
		now, deadline := time.Now(), w.retryAt
		if w.routesChanged && !now.Before(w.routeHoldoffEnds) {
			w.routesChanged, w.routeHoldoffEnds = false, now.Add(routeHoldoff)
			w.host.routeVersion.Inc()
		}
		if !deadline.IsZero() && !now.Before(deadline) {
			return true
		}
		if w.routesChanged {
			deadline = w.routeHoldoffEnds
		}
		_ = w.host.changes.SetReadDeadline(deadline) // It fails only after Close, as Read then does.
		if _, err := w.host.changes.Read(head[:]); errors.Is(err, os.ErrDeadlineExceeded) {
			continue
		} else if err != nil {
			return errors.Is(err, unix.ENOBUFS)
		}

		messageType, body := binary.NativeEndian.Uint16(head[4:]), head[unix.SizeofNlMsghdr:]
		switch messageType {
		case unix.RTM_NEWLINK, unix.RTM_DELLINK, unix.RTM_NEWADDR, unix.RTM_DELADDR:
			isCurrent := int(binary.NativeEndian.Uint32(body[4:])) == w.current.Index
			// A bridge reports the removal of one of its ports with AF_BRIDGE.
			w.unregistered = w.unregistered || isCurrent && messageType == unix.RTM_DELLINK && body[0] == unix.AF_UNSPEC
			if isCurrent || !w.isSelected(&w.current) {
				return true
			}
		}
		w.routesChanged = true
	}
}
