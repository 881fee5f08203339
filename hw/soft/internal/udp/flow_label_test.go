package udp_test

import (
	"encoding/binary"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// leaseFlowLabel leases a flow label exclusively for one socket.
func (fx *fixture) leaseFlowLabel(t *testing.T) {
	const ipv6FlowLabelManager, exclusive, create = 32, 1, 1
	request := struct { // in6_flowlabel_req
		Dst           [16]byte
		Label         [4]byte
		Action, Share uint8
		Flags         uint16
		_             [8]byte
	}{Dst: fx.b.Addr(fx.family).As16(), Label: [4]byte{3: 1}, Share: exclusive, Flags: create}
	var fd int
	fx.a.Do(func() { fd = assert.Must(unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))(t) })
	t.Cleanup(func() { assert.OK(t, unix.Close(fd)) })
	encoded := string(assert.Must(binary.Append(nil, binary.NativeEndian, request))(t))
	assert.OK(t, unix.SetsockoptString(fd, unix.SOL_IPV6, ipv6FlowLabelManager, encoded))
}

func TestFlowLabelIsClearedAfterExclusiveLease(t *testing.T) {
	fx := newFixture(t, netlab.IPv6)
	path := fx.from.Endpoint.PathTo(fx.to.Endpoint)
	path.FlowLabel, path.TrafficClass = 0x12345, 0x28
	dest := fx.from.DestForPath(path, fx.to.Num())
	fx.from.Send(dest, "before")
	assert.Equal(t, "label", fx.to.Expect("before").GRH.FlowLabel, path.FlowLabel)

	fx.leaseFlowLabel(t)
	fx.local.DrainCaptured()
	twoBatches := []string{"one", "two", "a longer one", "a second one"}
	fx.from.Send(dest, twoBatches...)
	actual := fx.to.Expect(twoBatches...).GRH
	assert.Equal(t, "received label, captured label and traffic class",
		[]any{actual.FlowLabel, fx.local.DrainCaptured()[0].GRH.FlowLabel, actual.TrafficClass}, []any{uint32(0), uint32(0), path.TrafficClass})
	assert.Equal(t, "offload disabled", fx.local.Log.HasLine("no UDP segmentation offload"), false)
}
