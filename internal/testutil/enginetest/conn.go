package enginetest

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"testing"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// NewUDPDeviceName returns the name of a udp device on a random loopback address.
func NewUDPDeviceName() string {
	return fmt.Sprintf("udp:127.%d.%d.%d", 1+rand.N(254), rand.N(256), 1+rand.N(254))
}

// ForEachSoftLink runs test as a subtest on shm and on udp, with the names of two
// devices that reach each other.
func ForEachSoftLink(t *testing.T, test func(t *testing.T, client, server string)) {
	t.Helper()
	fabric := NewShmDeviceName()
	t.Run("shm", func(t *testing.T) { test(t, fabric, fabric) })
	t.Run("udp", func(t *testing.T) { test(t, NewUDPDeviceName(), NewUDPDeviceName()) })
}

// ForEachLink is [ForEachSoftLink] that also runs on a kernel device that DPENG_DEVICE names.
func ForEachLink(t *testing.T, test func(t *testing.T, client, server string)) {
	t.Helper()
	ForEachSoftLink(t, test)
	if name := os.Getenv("DPENG_DEVICE"); name != "" {
		// librdmacm keeps a device open from its first use on, which is no test's leak.
		e := Open(t, engine.Config{Device: name})
		assert.Must(e.Listen(FormatAddress(t, e, 0)))(t)
		Close(t, e)
		t.Run(name, func(t *testing.T) { test(t, name, name) })
	}
}

// FormatAddress returns the address to dial for a service port on e's first port.
func FormatAddress(tb testing.TB, e *engine.Engine, service uint16) string {
	tb.Helper()
	info := assert.Must(assert.Must(e.Port(1))(tb).Info())(tb)
	if info.LinkLayer == hw.InfiniBand {
		return fmt.Sprint("localhost:", service)
	}
	return netip.AddrPortFrom(wire.AddrOf(info.GIDs[assert.Must(info.ChooseGID(netip.Addr{}))(tb)]), service).String()
}

// Listen listens on a free service port of e, and returns the address to dial.
func Listen(tb testing.TB, e *engine.Engine) (*engine.Listener, string) {
	tb.Helper()
	l := assert.Must(e.Listen(":0"))(tb)
	return l, FormatAddress(tb, e, l.Addr().Port())
}

// DialResult is the result of an asynchronous dial.
type DialResult struct {
	Conn *engine.Conn
	Err  error
}

// DialAsync dials on another goroutine.
func DialAsync(tb testing.TB, e *engine.Engine, address string, cfg engine.ConnConfig) <-chan DialResult {
	result := make(chan DialResult, 1)
	go func() {
		c, err := e.DialWith(tb.Context(), address, cfg)
		result <- DialResult{c, err}
	}()
	return result
}

// NewConnFixture returns a fixture for c, a connection of e.
func NewConnFixture(tb testing.TB, e *engine.Engine, c *engine.Conn) *QPFixture {
	tb.Helper()
	return &QPFixture{Engine: e, CQ: c.SendCQ, QP: c.QP, MR: assert.Must(e.Alloc(4096, hw.FullAccess))(tb), tb: tb}
}
