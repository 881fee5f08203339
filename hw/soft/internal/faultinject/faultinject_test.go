package faultinject_test

import (
	"math"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/hw/soft/fault"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// newQPPair returns a UD QP on a port without faults, and one on a port with faults.
func newQPPair(t *testing.T, name string, faults fault.Link) (from, to *porttest.QP, faulty *porttest.Device) {
	t.Helper()
	a, b := porttest.NewHosts(t)
	faulty = assert.Must(porttest.OpenWith(t, b.Host, soft.Config{Name: name, Faults: faults}))(t)
	return porttest.Open(t, a.Host, name).NewUD(), faulty.NewUD(), faulty
}

// waitForFrame polls d until it has captured a frame, whether or not that is then dropped.
func waitForFrame(t *testing.T, d *porttest.Device) {
	t.Helper()
	assert.WaitUntil(t, "a frame", func() bool {
		d.NextEvent()
		return len(d.DrainCaptured()) > 0
	})
}

func TestFaultRatesMatchProbabilities(t *testing.T) {
	const sent, probability = 2000, 0.1
	for _, name := range []string{"udp:eth0", "eth:eth0"} {
		for kind, c := range map[string]struct {
			faults fault.Link
			count  func(hw.Counters) uint64
		}{
			"drop":      {fault.Link{Drop: probability}, func(c hw.Counters) uint64 { return sent - c.PacketsReceived }},
			"duplicate": {fault.Link{Duplicate: probability}, func(c hw.Counters) uint64 { return c.PacketsReceived - sent }},
			"corrupt":   {fault.Link{Corrupt: probability}, func(c hw.Counters) uint64 { return c.BadICRC }},
		} {
			t.Run(name+" "+kind, func(t *testing.T) {
				from, to, faulty := newQPPair(t, name, c.faults)
				dest := from.DestFor(to)
				for range sent {
					from.Send(dest, "a message that is much longer than the few bits that no ICRC covers")
					waitForFrame(t, faulty)
				}
				// The seed is fixed, and this is four standard deviations.
				if actual := float64(c.count(faulty.PortCounters())); math.Abs(actual-sent*probability) > 54 {
					t.Errorf("%v of %d packets, expected about %v", actual, sent, sent*probability)
				}
			})
		}
	}
}

func TestReorderedPacketIsDelivered(t *testing.T) {
	from, to, _ := newQPPair(t, "udp:eth0", fault.Link{Reorder: 1})
	from.Send(from.DestFor(to), "alone")
	to.Expect("alone")
	from.Send(from.DestFor(to), "one", "two") // They arrive as one datagram.
	to.Expect("two", "one")
}

func TestOutageDropsBothDirections(t *testing.T) {
	from, to, faulty := newQPPair(t, "udp:eth0", fault.Link{Flap: time.Millisecond, Down: 24 * time.Hour})
	faulty.WaitForEvent(hw.EventPortDown)
	assert.Equal(t, "state", faulty.PortInfo().State, hw.PortDown)
	to.Send(to.DestFor(from), "out")
	assert.Equal(t, "frames sent", len(faulty.DrainCaptured()), 0)
	from.Send(from.DestFor(to), "in")
	waitForFrame(t, faulty)
	assert.Equal(t, "packets received", faulty.PortCounters().PacketsReceived, 0)
}

func TestFlappingPortBecomesActiveAgain(t *testing.T) {
	for _, name := range []string{"shm", "udp:127.0.0.1:0"} {
		d := assert.Must(porttest.OpenWith(t, nil, soft.Config{Name: name, Faults: fault.Link{Flap: time.Millisecond, Down: time.Millisecond}}))(t)
		for range 2 {
			d.WaitForEvent(hw.EventPortDown)
			d.WaitForEvent(hw.EventPortActive)
		}
	}
}

func TestRegisterPassesThroughFaultInjection(t *testing.T) {
	_, _, faulty := newQPPair(t, "eth:eth0", fault.Link{Drop: 1})
	assert.Must(faulty.Register(1, hw.VLAN(5)))(t)
}

func TestInvalidFaultsAreRejected(t *testing.T) {
	for cause, faults := range map[string]fault.Link{
		"shm has no packets": {Drop: 0.1},
		"NaN":                {Corrupt: math.NaN()},
		"-1%":                {Reorder: -0.01},
		"flap is 1ns":        {Flap: 1},
		"no flap":            {Down: time.Second},
	} {
		assert.Error(t, assert.Err(soft.Open(soft.Config{Name: "shm", Faults: faults})), hw.ErrInvalid, cause)
	}
}
