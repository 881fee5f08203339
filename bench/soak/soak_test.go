package soak_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/soak"
	"github.com/dpeng/dpeng/hw/soft/fault"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestMain(m *testing.M) {
	bench.ServeIfChild()
	enginetest.Main(m)
}

// The command's tests cover more cases. These run in this process, for the race detector.
func TestRunSurvivesFaultsAndKills(t *testing.T) {
	for device, faults := range map[string]fault.Link{
		"shm":             {Flap: 300 * time.Millisecond},
		"udp:127.0.0.1:0": {Drop: 0.01, Duplicate: 0.01, Reorder: 0.01, Corrupt: 0.01},
	} {
		t.Run(device, func(t *testing.T) {
			hwtest.CheckLeaks(t)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			r := assert.Must(soak.Run(ctx, soak.Config{
				Device: device, QPs: 4, Size: 16 << 10, Faults: faults, Kill: 2 * time.Second,
				Progress: func(r *soak.Result) {
					if r.Kills > 0 && r.Ops > 0 && len(r.Links) == 2 {
						cancel()
					}
				},
			}))(t)
			assert.OK(t, r.Err())
			assert.Equal(t, "verdict", r.Verdict(), "interrupted")
		})
	}
}

func TestRunReportsIncompatiblePeer(t *testing.T) {
	for reply, expected := range map[string]string{
		"HTTP/1.1 400 Bad Request\r\n": "not dpeng soak",
		`{"Soak":1}` + "\n":            "version 1, expected 2",
		strings.Repeat("x", 1<<20):     "a line of more than",
	} {
		other := assert.Must(net.Listen("tcp", "127.0.0.1:0"))(t)
		free := assert.Must(net.Listen("tcp", "127.0.0.1:0"))(t)
		assert.OK(t, free.Close())
		done := make(chan net.Conn)
		go func() {
			conn, _ := other.Accept()
			fmt.Fprint(conn, reply)
			done <- conn
		}()
		peers := assert.Must(soak.LoadPeers(fmt.Sprint(other.Addr(), " ", free.Addr()), 0))(t)
		r := assert.Must(soak.Run(t.Context(), soak.Config{Peers: peers, QPs: 1}))(t)
		assert.Contains(t, fmt.Sprint(r.Err()), expected)
		assert.OK(t, errors.Join((<-done).Close(), other.Close()))
	}
}

func TestRunRejectsInvalidPeer(t *testing.T) {
	assert.Error(t, assert.Err(soak.Run(t.Context(), soak.Config{Peers: []string{"127.0.0.1:x", "127.0.0.1"}})), bench.ErrInput, "expected a TCP port")
}

func TestTotalPacketLossReportsQPError(t *testing.T) {
	r := assert.Must(soak.Run(t.Context(), soak.Config{Device: "udp:127.0.0.1:0", QPs: 4, Size: 64, Faults: fault.Link{Drop: 1}}))(t)
	assert.Contains(t, fmt.Sprint(r.Err()), "retries exhausted; QP 0x")
}
