package netlab_test

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func listen(t *testing.T, e netlab.Interface, family int) (c *net.UDPConn) {
	t.Helper()
	e.Do(func() {
		c = assert.Must(net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(e.Addr(family), 0))))(t)
	})
	t.Cleanup(func() { assert.OK(t, c.Close()) })
	assert.OK(t, c.SetDeadline(time.Now().Add(assert.Timeout)))
	return c
}

func TestPairCarriesPackets(t *testing.T) {
	hwtest.CheckLeaks(t)
	a, b := netlab.NewHostPair(t, 9000)
	assert.Equal(t, "MTU", b.Link(b.Name).Attrs().MTU, 9000)
	for _, family := range []int{netlab.IPv4, netlab.IPv6} {
		from, to := listen(t, a, family), listen(t, b, family)
		assert.Must(from.WriteTo([]byte{1}, to.LocalAddr()))(t)
		_, source, err := to.ReadFromUDPAddrPort(make([]byte, 1))
		assert.OK(t, err)
		assert.Equal(t, "source", source.Addr(), a.Addr(family))
	}
}

func TestNamespaceIsEnteredOnlyDuringCalls(t *testing.T) {
	const self = "/proc/thread-self/ns/net"
	currentNamespace := func() string { return assert.Must(os.Readlink(self))(t) }
	original, h := currentNamespace(), netlab.NewHost(t)
	var inside string
	h.Do(func() { inside = currentNamespace() })
	assert.Equal(t, "Do kept the original namespace", inside == original, false)
	assert.Equal(t, "a command's namespace", h.Run("readlink", self), inside+"\n")
	assert.Equal(t, "the namespace afterwards", currentNamespace(), original)
}

func TestCommandsAreKilledAtTestEnd(t *testing.T) {
	cmd := exec.Command("sleep", "60")
	t.Cleanup(func() {
		if !t.Skipped() {
			assert.Equal(t, "state", cmd.ProcessState.String(), "signal: killed")
		}
	})
	netlab.NewHost(t).Start(cmd)
}
