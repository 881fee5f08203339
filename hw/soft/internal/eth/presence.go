package eth

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/netdev"
)

const (
	presenceSlots = 32
	// How long a presence caches that it is, or is not, the only one.
	exclusiveCacheTime = 10 * time.Millisecond
	sharedCacheTime    = time.Second
)

// A presence detects other eth ports with the same MAC, in any process. Each of them
// receives the packets for the others' QPs, and must not report those QPs as missing.
//
// A port binds the first free one of presenceSlots abstract Unix socket names. The names
// belong to the network namespace, and the kernel frees one when its process exits.
type presence struct {
	fd   int // -1 if no name is bound
	mac  hw.MAC
	slot int

	exclusive  bool
	validUntil time.Duration
}

func (p *presence) nameOf(slot int) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: fmt.Sprintf("@dpeng/eth/%v/%d", p.mac, slot)}
}

// announce binds a name for mac. If it cannot, isExclusive returns false.
func (p *presence) announce(host *netdev.Host, mac hw.MAC) {
	if p.fd >= 0 && p.mac == mac {
		return
	}
	p.close()
	*p = presence{fd: -1, mac: mac}
	_ = host.Do(func() (err error) {
		p.fd, err = unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	for ; p.fd >= 0 && p.slot < presenceSlots; p.slot++ {
		if unix.Bind(p.fd, p.nameOf(p.slot)) == nil {
			return
		}
	}
	p.close()
}

// isExclusive reports whether no other port has announced the same MAC.
func (p *presence) isExclusive(now time.Duration) bool {
	if now < p.validUntil {
		return p.exclusive
	}
	p.exclusive = p.fd >= 0
	for slot := 0; slot < presenceSlots && p.exclusive; slot++ {
		p.exclusive = slot == p.slot || errors.Is(unix.Connect(p.fd, p.nameOf(slot)), unix.ECONNREFUSED)
	}
	if p.validUntil = now + sharedCacheTime; p.exclusive {
		p.validUntil = now + exclusiveCacheTime
	}
	return p.exclusive
}

func (p *presence) close() {
	if p.fd >= 0 {
		_ = unix.Close(p.fd)
		p.fd = -1
	}
}
