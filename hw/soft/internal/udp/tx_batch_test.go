package udp_test

import (
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

func TestDeferredPacketsAreSentWithoutPolling(t *testing.T) {
	for name, after := range map[string]func(*porttest.Device){
		"the program waits": func(*porttest.Device) {},
		"the device closes": func(d *porttest.Device) { assert.OK(t, d.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			local, remote := porttest.Open(t, nil, "udp:127.0.0.1:0"), porttest.Open(t, nil, "udp:127.0.0.1:0")
			from, to := local.NewQP(hw.RC, 1), remote.NewQP(hw.RC, 1)
			from.Start(from.AttrFor(to))
			to.Start(to.AttrFor(from))
			for range 3 {
				assert.Must(from.PostSend([]hw.SendWR{{Op: hw.OpWrite}}))(t)
			}
			after(local)
			assert.WaitUntil(t, "three packets", func() bool {
				remote.NextEvent()
				return remote.PortCounters().PacketsReceived == 3
			})
		})
	}
}
