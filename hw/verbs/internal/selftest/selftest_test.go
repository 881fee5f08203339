package selftest_test

import (
	"crypto/rand"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/hw/verbs/internal/selftest"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// A faultyDevice applies corrupt to each batch of sends, and drops all events if dropsEvents
// is set.
type faultyDevice struct {
	hw.Device
	corrupt     func([]hw.SendWR) []hw.SendWR
	dropsEvents bool
}

func (d *faultyDevice) NextEvent() hw.Event {
	if event := d.Device.NextEvent(); !d.dropsEvents {
		return event
	}
	return hw.Event{}
}

func (d *faultyDevice) NewPD() (hw.PD, error) {
	inner, err := d.Device.NewPD()
	return pd{inner, d}, err
}

type pd struct {
	hw.PD
	device *faultyDevice
}

func (p pd) NewQP(cfg hw.QPConfig) (hw.QP, error) {
	inner, err := p.PD.NewQP(cfg)
	return qp{inner, p.device}, err
}

type qp struct {
	hw.QP
	device *faultyDevice
}

func (q qp) PostSend(wrs []hw.SendWR) (int, error) { return q.QP.PostSend(q.device.corrupt(wrs)) }

func openDevice(t *testing.T) hw.Device {
	t.Helper()
	d := assert.Must(soft.Open(soft.Config{Name: "shm:test-" + rand.Text()[:12]}))(t)
	t.Cleanup(func() { assert.OK(t, d.Close()) })
	return d
}

func TestRunPassesOnWorkingDevice(t *testing.T) {
	assert.OK(t, selftest.Run(openDevice(t), assert.Timeout))
}

func TestRunReportsEachFault(t *testing.T) {
	for expectedText, d := range map[string]*faultyDevice{
		"0 of 4 requests have completed": {corrupt: func([]hw.SendWR) []hw.SendWR { return nil }},
		"raised no event":                {corrupt: func(wrs []hw.SendWR) []hw.SendWR { return wrs }, dropsEvents: true},
		"the received data differs":      {corrupt: func(wrs []hw.SendWR) []hw.SendWR { wrs[1].Remote.Addr++; return wrs }},
		"immediate 2":                    {corrupt: func(wrs []hw.SendWR) []hw.SendWR { wrs[2].Imm++; return wrs }},
		hw.LocalProtectionError.Error():  {corrupt: func(wrs []hw.SendWR) []hw.SendWR { wrs[2].SGL[0].LKey++; return wrs }},
	} {
		t.Run(expectedText, func(t *testing.T) {
			d.Device = openDevice(t)
			timeout := assert.Timeout
			if d.dropsEvents || strings.HasPrefix(expectedText, "0 of") {
				timeout = 500 * time.Millisecond
			}
			if err := selftest.Run(d, timeout); err == nil || !strings.Contains(err.Error(), expectedText) {
				t.Errorf("the error is %v, expected it to contain %q", err, expectedText)
			}
		})
	}
}
