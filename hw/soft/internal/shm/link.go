// Package shm is the software HCA's link between the processes of one user on one host. It
// needs no ptrace permission and no space in /dev/shm.
//
// Each port listens on an abstract Unix socket named after its fabric and LID. Two ports
// that communicate share a session: a control socket, for descriptors and wake-ups, and one
// memory segment with an SPSC ring for each direction.
//
// A request's data moves in one of three ways:
//
//   - In the ring. This serves short messages, and memory of any kind.
//   - By reference. The packet in the ring holds an address, and the responder copies from
//     the requester's region.
//   - By direct access. The requester itself writes or reads the responder's region.
//
// The last two need one copy, and a region from Alloc that the peer has mapped. A region is
// offered to a peer when their QPs first use it. Until the peer has mapped it, and whenever
// a check fails, data goes through the ring, so only the responder reports access errors.
//
// The requester encodes packets into a batch (transmit.go, encode.go) and records it as in
// flight (inflight.go). The responder executes the batch (respond.go), and acknowledges it
// by advancing its ring position, or writes a NAK into the batch's header.
package shm

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"regexp"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/internal/faultinject"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
)

const (
	mtu            hw.MTU = 4096
	lastLID        hw.LID = 0xbfff // the highest unicast LID
	maxLIDAttempts        = 64
	maxPeers              = 2048 // sessions on one port
)

var fabricName = regexp.MustCompile(`^[A-Za-z0-9._-]{0,64}$`)

// link implements [hca.DirectLink].
type link struct {
	hca      *hca.Port
	fabric   string
	lid      hw.LID
	gid      hw.GID
	info     hw.PortInfo
	listener *net.UnixListener
	tap      *tap            // nil unless the port captures
	ctx      context.Context // canceled when the link closes
	cancel   context.CancelFunc
	tasks    sync.WaitGroup

	// Guarded by the HCA's lock.
	sessions    []*session
	routes      map[hw.LID]*session
	extents     [maxBatchPackets]hca.Extent // scratch space of receiveSends
	importCount int                         // peers' regions mapped
	dialErr     error                       // of the latest dial
}

// Open binds a free LID in fabric. The LID is released when the link closes or the process
// exits.
func Open(h *hca.Port, fabric string, guid uint64) (hca.Link, error) {
	if !fabricName.MatchString(fabric) {
		return nil, fmt.Errorf("%w: the fabric name is %.80q, expected at most 64 letters, digits, dots, dashes and underscores", hw.ErrInvalid, fabric)
	}
	l := &link{hca: h, fabric: fabric, gid: hw.GID{0xfe, 0x80}, routes: map[hw.LID]*session{}}
	binary.BigEndian.PutUint64(l.gid[8:], guid)
	if err := faultinject.InjectSessionFaults(h, l.closeAllSessions); err != nil {
		return nil, err
	}
	if h.Capture != nil {
		l.tap = &tap{link: l}
	}

	// Random LIDs make it unlikely that a closed port's LID is reused soon.
	var err error
	for range maxLIDAttempts {
		l.lid = 1 + rand.N(lastLID)
		if l.listener, err = net.ListenUnix(network, l.address(l.lid)); !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("bind a LID: %w", err)
	}
	h.Framing = wire.InfiniBand
	l.info = hw.PortInfo{
		State: hw.PortActive, LinkLayer: hw.InfiniBand, MTU: mtu, LID: l.lid,
		GIDs: []hw.GID{l.gid}, PKeys: []uint16{wire.DefaultPKey},
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.tasks.Go(l.listen)
	return l, nil
}

const network = "unixpacket"

func (l *link) address(lid hw.LID) *net.UnixAddr {
	return &net.UnixAddr{Net: network, Name: fmt.Sprintf("@dpeng/%d/%s/%d", os.Geteuid(), l.fabric, lid)}
}

func (l *link) Info() hw.PortInfo { return l.info }

// Resolve starts the session, because a UD send cannot report that this process lacks the
// descriptors or the memory for one.
func (l *link) Resolve(to *format.Address) error {
	if err := checkLID(to.DLID); err != nil {
		return err
	}
	_, err := l.route(to.DLID)
	return err
}

func checkLID(lid hw.LID) error {
	if lid == 0 || lid > lastLID {
		return fmt.Errorf("%w: DLID %#x is not a unicast LID: is the peer on shm too?", hw.ErrInvalid, lid)
	}
	return nil
}

func (l *link) Poll() (worked bool) {
	for i := 0; i < len(l.sessions); i++ { //nolint:intrange // poll may remove a session.
		if l.sessions[i].poll() {
			worked = true
		}
	}
	return worked
}

func (l *link) Sleep() bool {
	return !slices.ContainsFunc(l.sessions, func(s *session) bool { return !s.prepareSleep() })
}

func (l *link) Close() {
	l.cancel()
	_ = l.listener.Close() // Nothing is buffered in it.
	l.hca.Lock()
	for len(l.sessions) > 0 {
		l.sessions[0].close()
	}
	l.hca.Unlock()
	l.tasks.Wait()
}

// route returns the session that carries requests to a LID, and dials if there
// is none. It returns nil and no error if no port has that LID.
func (l *link) route(lid hw.LID) (*session, error) {
	s := l.routes[lid]
	if s == nil {
		return l.dial(lid)
	}
	if s.successor != nil && s.isIdle() {
		l.routes[lid] = s.successor
		return s.successor, nil
	}
	return s, nil
}

// addSession starts s. When two ports dial each other at once, both switch to the session
// that the lower LID dialed, so that acknowledgements are piggybacked on replies.
func (l *link) addSession(s *session) {
	l.sessions = append(l.sessions, s)
	switch current := l.routes[s.lid]; {
	case current == nil:
		l.routes[s.lid] = s
	case current.dialed && !s.dialed && s.lid < l.lid:
		current.successor = s
	}
	l.tasks.Go(s.readControl)
	l.tasks.Go(s.writeControl)
	l.hca.Wake() // A sleeping poller has not yet requested wake-ups from this peer.
}

// handlePeerLoss closes every session with lid, whose process exited or violated the
// protocol, and fails the RC QPs that are connected to it.
func (l *link) handlePeerLoss(lid hw.LID, cause error) {
	for _, s := range slices.Clone(l.sessions) {
		if s.lid == lid {
			s.close()
		}
	}
	for qp := range l.hca.QPs() {
		if c, ok := qp.Transport.(*conn); ok && c.link == l {
			c.handlePeerLoss(lid, cause)
		}
	}
}

// closeAllSessions injects an outage: it closes every session as if its peer had exited.
func (l *link) closeAllSessions() {
	for len(l.sessions) > 0 {
		l.handlePeerLoss(l.sessions[0].lid, errors.New("Config.Faults injected an outage"))
	}
}
