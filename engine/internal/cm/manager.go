// Package cm is the InfiniBand connection manager, with RDMA-CM's addressing. It
// implements [hw.Connector] on any device that carries MADs.
//
//	active                      passive
//	REQ sent     ── REQ ─▶      REQ received   (MRA while the application decides)
//	REP received ◀─ REP ──      REP sent
//	established  ── RTU ─▶      established
//
// Either end disconnects with a DREQ, whose reply is a DREP, and rejects or aborts a
// handshake with a REJ. REQ, REP and DREQ are retransmitted until a reply arrives,
// and a duplicate gets the same reply again.
package cm

import (
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/madtransport"
)

// closeTimeout is how long after the last DREQ Close waits for the DREPs.
const closeTimeout = 250 * time.Millisecond

// A Manager runs the connections of one device. It has no goroutine: the pollers deliver
// its MADs, and each connection has a timer.
//
// mu guards the fields below it, and the state of every conn and listener. MADs are sent
// with mu held. Callbacks and QP modifications run without it.
type Manager struct {
	device hw.Device
	guid   uint64
	ports  []*port
	logger *slog.Logger

	mu         sync.Mutex
	callbacks  []func() // for unlock to call
	conns      map[mad.CommID]*conn
	requests   map[requestKey]*conn // passive connections
	peerQPs    map[qpKey]*conn      // connections whose peer QP is known
	timeWait   timeWait
	listeners  map[uint16][]*listener
	sourcePort uint16
	lastDREQ   time.Time
	drained    chan struct{} // nil until Close is called; closed when conns is then empty
}

// A port is one port of the device.
type port struct {
	num       int
	transport madtransport.Transport
	directory directory // of a shm port
}

// A portAddress identifies a remote port, and the local port that reaches it.
type portAddress struct {
	port *port
	lid  hw.LID
	gid  hw.GID
}

func (p *port) portAddress(a mad.Address) portAddress { return portAddress{p, a.DLID, a.DGID} }

// send sends m once. A failure is treated as a lost message: the peer retransmits or times
// out.
func (p *port) send(m *mad.MAD, to mad.Address) { _ = p.transport.Send(m, to, mad.Retry{}) }

// A requestKey distinguishes a retransmitted REQ from a new one.
type requestKey struct {
	portAddress
	id mad.CommID
}

// A qpKey names a peer's QP.
type qpKey struct {
	portAddress
	guid uint64
	qpn  hw.QPN
}

// New starts handling the connection requests that reach a device.
func New(device hw.Device, mads madtransport.Device, logger *slog.Logger) (*Manager, error) {
	info := device.Info()
	m := &Manager{
		device: device, guid: info.GUID, logger: logger, sourcePort: uint16(rand.Uint32()),
		conns: map[mad.CommID]*conn{}, requests: map[requestKey]*conn{}, peerQPs: map[qpKey]*conn{},
		listeners: map[uint16][]*listener{},
	}
	m.mu.Lock()
	defer m.unlock()
	filter := mad.Filter{Class: mad.ClassCM, ClassVersion: mad.CMVersion, Methods: []mad.Method{mad.Send, mad.Get}}
	for num := 1; num <= info.Ports; num++ {
		p := &port{num: num, directory: newDirectory(info.Name, num)}
		var err error
		p.transport, err = mads.RegisterMAD(num, filter, func(message *mad.MAD, from mad.Address) { m.receive(p, message, from) })
		if err != nil {
			return nil, err
		}
		m.ports = append(m.ports, p)
	}
	return m, nil
}

// unlock releases m.mu, and then runs the callbacks that were queued under it.
func (m *Manager) unlock() {
	callbacks := m.callbacks
	m.callbacks = nil
	m.mu.Unlock()
	for _, f := range callbacks {
		f()
	}
}

// addConn adds c to m.conns under an unused, random communication ID.
func (m *Manager) addConn(c *conn) {
	for c.ids.Local = 0; c.ids.Local == 0 || m.conns[c.ids.Local] != nil; {
		c.ids.Local = mad.CommID(rand.Uint32())
	}
	m.conns[c.ids.Local] = c
}

// Close disconnects every connection, and waits up to closeTimeout for the DREPs. The
// listeners must be closed, and the pollers running.
func (m *Manager) Close() { m.close(closeTimeout) }

func (m *Manager) close(timeout time.Duration) {
	m.mu.Lock()
	for _, c := range m.conns {
		c.close()
	}
	drained := make(chan struct{})
	m.drained = drained
	wait := timeout - time.Since(m.lastDREQ)
	if len(m.conns) == 0 {
		wait = 0
	}
	m.unlock()

	if wait > 0 {
		select {
		case <-drained:
		case <-time.After(wait):
		}
	}
	m.mu.Lock()
	defer m.unlock()
	for _, c := range m.conns {
		c.finish(nil)
	}
}

// Len returns the number of connections, including those that are connecting or
// disconnecting.
func (m *Manager) Len() int {
	m.mu.Lock()
	defer m.unlock()
	return len(m.conns)
}
