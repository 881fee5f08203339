package hw_test

import (
	"encoding/json/v2"
	"errors"
	"slices"
	"testing"

	"github.com/dpeng/dpeng/hw"
)

// stubDevice has the same Ethernet port under every number but 0.
type stubDevice struct{ hw.Device }

func (stubDevice) Info() hw.DeviceInfo { return hw.DeviceInfo{Limits: hw.Limits{MaxRDAtomic: 16}} }

func (stubDevice) Port(num int) (hw.PortInfo, error) {
	if num == 0 {
		return hw.PortInfo{}, hw.ErrInvalid
	}
	return hw.PortInfo{LinkLayer: hw.Ethernet, MTU: 1024, GIDs: []hw.GID{{15: 1}, {15: 2}}}, nil
}

// stubQP records its transitions, and fails the one to failingState.
type stubQP struct {
	hw.QP
	failingState hw.State
	states       []hw.State
}

func (*stubQP) Num() hw.QPN { return 77 }

func (qp *stubQP) Modify(to hw.State, _ hw.QPAttr) error {
	if qp.states = append(qp.states, to); to == qp.failingState {
		return hw.ErrState
	}
	return nil
}

func TestNewEndpoint(t *testing.T) {
	actual, err := hw.NewEndpoint(stubDevice{}, &stubQP{}, 2, 1)
	expected := hw.Endpoint{
		Port: 2, LinkLayer: hw.Ethernet, GID: hw.GID{15: 2}, GIDIndex: 1, MTU: 1024, Reads: 16, QPN: 77,
		PSN: actual.PSN % (1 << 24),
	}
	if err != nil || actual != expected {
		t.Errorf("actual %+v, %v; expected %+v", actual, err, expected)
	}
	for _, bad := range []struct{ port, gid int }{{0, 0}, {1, -2}, {1, 2}} {
		if _, err := hw.NewEndpoint(stubDevice{}, &stubQP{}, bad.port, bad.gid); !errors.Is(err, hw.ErrInvalid) {
			t.Errorf("%+v: actual error %v, expected %v", bad, err, hw.ErrInvalid)
		}
	}
}

func TestEndpointAsJSON(t *testing.T) {
	expected := hw.Endpoint{Port: 1, LID: 3, GID: hw.GID{10: 0xff, 11: 0xff, 12: 127, 15: 1}, MTU: 4096, QPN: 5, PSN: 6}
	text, err := json.Marshal(expected)
	if err != nil {
		t.Fatal(err)
	}
	var actual hw.Endpoint
	if err := json.Unmarshal(text, &actual); err != nil || actual != expected {
		t.Errorf("%s: actual %+v, %v; expected %+v", text, actual, err, expected)
	}
	if err := json.Unmarshal([]byte(`{"GID": "fe80"}`), &actual); !errors.Is(err, hw.ErrInvalid) {
		t.Errorf("malformed GID: actual error %v, expected %v", err, hw.ErrInvalid)
	}
}

func TestNewQPAttrMatchesPeerAttributes(t *testing.T) {
	x := hw.Endpoint{Port: 1, LinkLayer: hw.InfiniBand, LID: 1, MTU: 4096, Reads: 4, QPN: 10, PSN: 100}
	y := hw.Endpoint{Port: 2, LinkLayer: hw.Ethernet, GID: hw.GID{15: 2}, GIDIndex: 3, MTU: 1024, Reads: 16, QPN: 20, PSN: 200}
	for local, remote := range map[hw.Endpoint]hw.Endpoint{x: y, y: x} {
		actual := hw.NewQPAttr(local, remote)
		expected := actual
		expected.Port, expected.SendPSN, expected.DestQPN, expected.RecvPSN = local.Port, local.PSN, remote.QPN, remote.PSN
		expected.MTU, expected.InitiatorDepth, expected.ResponderResources = 1024, 4, 4
		expected.Path = hw.Path{DLID: remote.LID, DGID: remote.GID, Global: local == y, GIDIndex: local.GIDIndex, HopLimit: 64}
		if actual != expected {
			t.Errorf("actual %+v, expected %+v", actual, expected)
		}
	}
}

func TestConnect(t *testing.T) {
	for _, tc := range []struct {
		failingState hw.State
		expected     []hw.State
		err          error
	}{
		{hw.StateError, []hw.State{hw.StateInit, hw.StateRTR, hw.StateRTS}, nil},
		{hw.StateRTR, []hw.State{hw.StateInit, hw.StateRTR}, hw.ErrState},
	} {
		qp := &stubQP{failingState: tc.failingState}
		if err := hw.Connect(qp, hw.QPAttr{}); !errors.Is(err, tc.err) || !slices.Equal(qp.states, tc.expected) {
			t.Errorf("actual %v, %v; expected %v, %v", qp.states, err, tc.expected, tc.err)
		}
	}
}
