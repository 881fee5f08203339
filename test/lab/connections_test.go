//go:build lab

package lab_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

// TestConnections runs dpeng's connection manager and MAD agent against the kernel's.
func TestConnections(t *testing.T) {
	hwtest.CheckLeaks(t)
	assert.SkipUnless(t, "rping", assert.Err(exec.LookPath("rping")) == nil)
	g := bootGuest(t, link{1500, 1024})
	compileForGuest(t, g, "cm", "rdma/rdma_cma.h", "-lrdmacm", "-libverbs")
	compileForGuest(t, g, "umad", "infiniband/umad.h", "-libumad")
	bin := buildCommand(t, "cmd/dpeng")

	for _, f := range families {
		for _, size := range []int{64, 65535} {
			t.Run(fmt.Sprintf("%s/ping/%dB", f.name, size), func(t *testing.T) { testPing(t, g, bin, f, size) })
		}
		t.Run(f.name+"/Dial", func(t *testing.T) { newCMHost(t, g, f).testDial() })
		t.Run(f.name+"/Listen", func(t *testing.T) { newCMHost(t, g, f).testListen() })
		t.Run(f.name+"/MAD", func(t *testing.T) { newCMHost(t, g, f).testMAD() })
	}
	t.Run("KeepAlive", func(t *testing.T) { newCMHost(t, g, ipv4).testKeepAlive() }) // Last, because it sets the guest's link down.
}

func compileForGuest(t *testing.T, g *guest, name, header string, libraries ...string) {
	t.Helper()
	assert.SkipUnless(t, "gcc and "+header, assert.Err(exec.LookPath("gcc")) == nil && fileExists("/usr/include/"+header))
	gcc := exec.Command("gcc", append([]string{"-Wall", "-Werror", "-o", filepath.Join(g.sharedDirectory, name), "-xc", "-"}, libraries...)...)
	gcc.Stdin, gcc.Stderr = bytes.NewReader(assert.Must(os.ReadFile("testdata/"+name+".c"))(t)), t.Output()
	assert.OK(t, gcc.Run())
}

func testPing(t *testing.T, g *guest, bin string, f family, size int) {
	ctx, cancel := context.WithTimeout(t.Context(), guestTimeout)
	defer cancel()
	port := g.newPort()
	options := fmt.Sprintf("-C 5 -S %d -p %d ", size, port)
	dpeng := func(args string) (cmd *exec.Cmd, out *strings.Builder) {
		cmd, out = exec.CommandContext(ctx, bin, strings.Fields("ping -d udp:br0 "+options+args)...), new(strings.Builder)
		cmd.Stdout, cmd.Stderr = out, out
		g.host.Start(cmd)
		return cmd, out
	}

	served := g.startJob(t, fmt.Sprint("rping -s -v -a ", f.guest, " ", options))
	g.waitUntil(t, "rping to listen", func() bool {
		cmd, out := dpeng("--timeout 1m " + f.guest.String())
		err := cmd.Wait()
		if err != nil && strings.Contains(out.String(), hw.ErrNoListener.Error()) {
			return false
		}
		if err != nil || !strings.Contains(out.String(), "5 pings verified, MTU 1024") {
			t.Fatalf("dpeng ping: %v\n%s", err, out)
		}
		return true
	})
	assert.Equal(t, "pings that the server printed", strings.Count(served(), "server ping data: rdma-ping-"), 5)

	cmd, out := dpeng("--listen")
	pinged := g.startJob(t, fmt.Sprint("for try in {1..20}; do rping -c -V -v -a ", f.host, " ", options, "&& exit; done; exit 1"))()
	assert.Equal(t, "pings that the client validated", strings.Count(pinged, "ping data: rdma-ping-"), 5)
	if err := cmd.Wait(); err != nil || !strings.Contains(out.String(), `msg="client done"`) || !strings.Contains(out.String(), "pings=5") {
		t.Fatalf("dpeng ping --listen: %v\n%s", err, out)
	}
}

// A cmHost is an engine on all addresses of the host.
type cmHost struct {
	*engine.Engine
	family
	t   *testing.T
	g   *guest
	ctx context.Context
}

func newCMHost(t *testing.T, g *guest, f family) *cmHost {
	ctx, cancel := context.WithTimeout(t.Context(), guestTimeout)
	t.Cleanup(cancel)
	h := &cmHost{family: f, t: t, g: g, ctx: ctx}
	g.host.Do(func() { h.Engine = enginetest.Open(t, engine.Config{Device: "udp:br0"}) })
	return h
}

// dial connects to a new cm.c server in the guest, whose private data is word.
func (h *cmHost) dial(word string, keepAlive time.Duration) (conn *engine.Conn, output func() string, err error) {
	service := netip.AddrPortFrom(h.guest, h.g.newPort())
	output = h.g.startJob(h.t, fmt.Sprintln("./cm listen", service.Addr(), service.Port(), word))
	h.g.waitUntil(h.t, "a listener in the guest", func() bool {
		h.g.host.Do(func() {
			conn, err = h.DialWith(h.ctx, service.String(), engine.ConnConfig{PrivateData: []byte("hello"), Timeout: guestTimeout, KeepAlive: keepAlive})
		})
		return !errors.Is(err, hw.ErrNoListener)
	})
	return conn, output, err
}

func (h *cmHost) waitForClose(conn *engine.Conn, cause error) {
	h.t.Helper()
	h.g.waitUntil(h.t, "the connection to close", func() bool { return conn.Err() != nil })
	assert.Error(h.t, conn.Err(), cause, "")
}

func trimPadding(data []byte) string { return strings.TrimRight(string(data), "\x00") }

// expectPeerParams checks cm.c's private data and address, and the negotiated MTU and read
// depths.
func (h *cmHost) expectPeerParams(conn *engine.Conn, word string) {
	h.t.Helper()
	assert.Equal(h.t, "private data", trimPadding(conn.Peer().PrivateData), word)
	assert.Equal(h.t, "addresses", [2]netip.Addr{conn.LocalAddr().Addr(), conn.RemoteAddr().Addr()}, [2]netip.Addr{h.host, h.guest})
	_, attr, err := conn.Query()
	assert.OK(h.t, err)
	assert.Equal(h.t, "MTU and depths", [3]int{int(attr.MTU), attr.InitiatorDepth, attr.ResponderResources}, [3]int{1024, 3, 2})
}

func (h *cmHost) testDial() {
	t := h.t
	h.g.host.Do(func() {
		_, err := h.DialWith(h.ctx, netip.AddrPortFrom(h.guest, h.g.newPort()).String(), engine.ConnConfig{Timeout: guestTimeout})
		assert.Error(t, err, hw.ErrNoListener, "")
	})

	const request = "CONNECT_REQUEST 0 \"hello\"\n"
	_, output, err := h.dial("reject", 0)
	assert.Error(t, err, hw.ErrRefused, "")
	rejection, _ := errors.AsType[*hw.RejectError](err)
	assert.Equal(t, "the reason", trimPadding(rejection.PrivateData), "reject")
	assert.Equal(t, "the kernel's events", output(), request)

	for _, word := range []string{"wait", "disconnect"} {
		conn, output, err := h.dial(word, 0)
		assert.OK(t, err)
		h.finishConnection(conn, word)
		assert.Equal(t, "the kernel's events", output(), request+"ESTABLISHED 0 \"\"\nDISCONNECTED 0 \"\"\n")
	}
}

// finishConnection checks conn, and then disconnects or waits for the guest to disconnect.
func (h *cmHost) finishConnection(conn *engine.Conn, word string) {
	h.t.Helper()
	assert.OK(h.t, conn.Confirmed(h.ctx))
	h.expectPeerParams(conn, word)
	if word == "disconnect" {
		h.waitForClose(conn, hw.ErrDisconnected)
	}
	assert.OK(h.t, conn.Close())
}

func (h *cmHost) testListen() {
	t, port := h.t, h.g.newPort()
	dial := func(word string) func() string { return h.g.startJob(t, fmt.Sprintln("./cm dial", h.host, port, word)) }
	assert.Equal(t, "the kernel's events", dial("anyone")(), "REJECTED 8 \"\"\n")

	listener := assert.Must(h.Listen(fmt.Sprint(":", port)))(t)
	output := dial("please")
	assert.OK(t, assert.Must(listener.Next(h.ctx))(t).Reject([]byte("not today")))
	assert.Equal(t, "the kernel's events", output(), "REJECTED 28 \"not today\"\n")

	for _, word := range []string{"wait", "disconnect"} {
		output := dial(word)
		h.finishConnection(assert.Must(listener.AcceptWith(h.ctx, engine.ConnConfig{PrivateData: []byte("welcome"), Timeout: guestTimeout}))(t), word)
		assert.Equal(t, "the kernel's events", output(), "ESTABLISHED 0 \"welcome\"\nDISCONNECTED 0 \"\"\n")
	}
}

func (h *cmHost) testMAD() {
	const vendorData = 16
	t := h.t
	agent := assert.Must(h.NewAgent(1, mad.Filter{Class: 0x30, ClassVersion: 1, OUI: 0x123456, Methods: []mad.Method{mad.Get}}))(t)
	output := h.g.startJob(t, fmt.Sprintln("./umad", h.gidIndex, hw.GID(h.host.As16())))

	request := assert.Must(agent.Receive(h.ctx))(t)
	assert.Equal(t, "the request", trimPadding(request.Data()[vendorData:]), "from the kernel")
	response := request.Response(0)
	copy(response.Data()[vendorData:], "from dpeng\x00\x00\x00\x00\x00")
	assert.OK(t, agent.Send(response, request.From))

	copy(request.Data()[vendorData:], response.Data()[vendorData:])
	to := request.From
	if h.host.Is6() { // Linux reads the traffic class from the GRH's first word, which is zero for IPv4.
		to.TrafficClass = 0x28
	}
	reply := assert.Must(agent.Request(h.ctx, request.MAD, to, mad.Retry{Timeout: guestTimeout}))(t)
	assert.Equal(t, "the response", trimPadding(reply.Data()[vendorData:]), "from dpeng, and back")

	address, hasResponse := strings.CutPrefix(output(), "0x81 from dpeng\n")
	assert.Equal(t, "libibumad received the response", hasResponse, h.host.Is6()) // See umad.c.
	from := assert.Must(mad.Linux.Parse(assert.Must(hex.DecodeString(address))(t)))(t)
	assert.Equal(t, "the sender in the kernel's ib_mad_addr", []any{from.QPN, from.Global, from.DGID, from.TrafficClass},
		[]any{hw.GSIQPN, true, hw.GID(h.host.As16()), to.TrafficClass})
}

func (h *cmHost) testKeepAlive() {
	t := h.t
	conn, _, err := h.dial("wait", 6*time.Second)
	assert.OK(t, err)
	received := func() uint64 { return assert.Must(h.Counters(1))(t).PacketsReceived }
	before := received()
	h.g.waitUntil(t, "responses to two probes", func() bool { return received() >= before+2 })
	assert.OK(t, conn.Err())
	h.g.startJob(t, "ip link set eth0 down")()
	h.waitForClose(conn, hw.ErrTimeout)
}
