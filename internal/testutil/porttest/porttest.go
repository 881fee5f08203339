// Package porttest opens and polls devices for the tests of udp and eth ports. A device has
// no poller: only the calls that wait, and DrainCaptured, poll it.
package porttest

import (
	"bytes"
	"fmt"
	"net/netip"
	"sync"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// NewHosts checks the test for leaks, and returns two hosts with an MTU of 1500.
func NewHosts(tb testing.TB) (a, b netlab.Interface) {
	tb.Helper()
	hwtest.CheckLeaks(tb)
	return netlab.NewHostPair(tb, 1500)
}

// ParseGID returns the GID of an IP address.
func ParseGID(addr string) hw.GID { return wire.GIDOf(netip.MustParseAddr(addr)) }

// PathTo returns the path from GID 0 to a GID.
func PathTo(gid hw.GID) hw.Path { return hw.Path{Global: true, DGID: gid} }

// A Device is a software HCA with a protection domain, a log and a packet capture.
type Device struct {
	hw.Device
	PD  hw.PD
	Log assert.Log

	tb      testing.TB
	emptyCQ hw.CQ
	mu      sync.Mutex
	frames  [][]byte
}

// Open opens a device until the test ends. If host is nil, it uses the test's own namespace.
func Open(tb testing.TB, host *netlab.Host, name string) *Device {
	tb.Helper()
	return assert.Must(TryOpen(tb, host, name))(tb)
}

// TryOpen is Open for a name that may be rejected.
func TryOpen(tb testing.TB, host *netlab.Host, name string) (*Device, error) {
	tb.Helper()
	return OpenWith(tb, host, soft.Config{Name: name})
}

// OpenWith is TryOpen with more settings than the name.
func OpenWith(tb testing.TB, host *netlab.Host, cfg soft.Config) (d *Device, err error) {
	tb.Helper()
	d = &Device{tb: tb}
	cfg.Logger, cfg.Capture = d.Log.Logger(), d.capture
	open := func() { d.Device, err = soft.Open(cfg) }
	if host == nil {
		open()
	} else {
		host.Do(open)
	}
	if err != nil {
		return nil, err
	}
	tb.Cleanup(func() { assert.OK(tb, d.Close()) })
	d.PD, d.emptyCQ = assert.Must(d.NewPD())(tb), assert.Must(d.NewCQ(1))(tb)
	return d, nil
}

func (d *Device) capture(_ hw.LinkLayer, frame []byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.frames = append(d.frames, bytes.Clone(frame))
}

// A Frame is a parsed frame and the result of its ICRC check.
type Frame struct {
	wire.Frame
	ICRC wire.CRCStatus
}

// DrainCaptured returns the Ethernet frames since the last call.
func (d *Device) DrainCaptured() []Frame {
	d.tb.Helper()
	assert.Must(d.emptyCQ.Poll(make([]hw.Completion, 1)))(d.tb) // A poll delivers the queued captures.
	d.mu.Lock()
	defer d.mu.Unlock()
	frames := make([]Frame, len(d.frames))
	for i, b := range d.frames {
		crcs, _ := frames[i].Parse(hw.Ethernet, b) // A frame that does not parse has an unchecked ICRC.
		frames[i].ICRC = crcs.ICRC
	}
	d.frames = nil
	return frames
}

// PortInfo returns the state of port 1.
func (d *Device) PortInfo() hw.PortInfo {
	d.tb.Helper()
	return assert.Must(d.Port(1))(d.tb)
}

// PortCounters returns the counters of port 1.
func (d *Device) PortCounters() hw.Counters {
	d.tb.Helper()
	return assert.Must(d.Counters(1))(d.tb)
}

// WaitForPort waits until done returns true for the state of port 1.
func (d *Device) WaitForPort(what string, done func(hw.PortInfo) bool) {
	d.tb.Helper()
	assert.WaitUntil(d.tb, what, func() bool { return done(d.PortInfo()) })
}

// WaitForEvent consumes events until one of kind for port 1, and sleeps while there is none.
func (d *Device) WaitForEvent(kind hw.EventKind) {
	d.tb.Helper()
	for event := (hw.Event{}); event != (hw.Event{Kind: kind, Num: 1}); {
		if event = d.NextEvent(); event.Kind == hw.EventNone {
			assert.Receive(d.tb, fmt.Sprintf("the event %q", kind), d.Notify())
		}
	}
}

// CheckPath returns an error if port 1 cannot use path.
func (d *Device) CheckPath(path hw.Path) error { return assert.Err(d.PD.NewAH(1, path)) }
