//go:build verbs && cgo

package verbs_test

import (
	"flag"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"testing"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/verbs"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

var disposable = flag.Bool("disposable", false, "the host is a disposable guest: add and remove interfaces and rxe links")

func runShell(t *testing.T, command string) {
	t.Helper()
	if out, err := exec.Command("sh", "-ec", command).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}
}

// newRXE creates an rxe device on a new dummy interface, and returns both names.
func newRXE(t *testing.T, subnet int) (name, iface string) {
	t.Helper()
	if !*disposable {
		t.Skip("this changes the host's devices; test/lab runs it in a guest")
	}
	name, iface = fmt.Sprint("rxe", subnet), fmt.Sprint("dummy", subnet)
	runShell(t, fmt.Sprintf("ip link add %[2]s up type dummy; ip address add 10.79.%[3]d.1/24 dev %[2]s; rdma link add %[1]s type rxe netdev %[2]s", name, iface, subnet))
	return name, iface
}

// startRemoval starts deleting a device. The kernel finishes when its users have closed it.
func startRemoval(t *testing.T, name string) <-chan error {
	t.Helper()
	cmd, removed := exec.Command("rdma", "link", "delete", name), make(chan error, 1)
	assert.OK(t, cmd.Start())
	go func() { removed <- cmd.Wait() }()
	return removed
}

func TestRemovalUnderLoad(t *testing.T) {
	hwtest.CheckLeaks(t)
	name, _ := newRXE(t, 1)
	l := newLoad(t, name)
	l.runFor(100)
	removed := startRemoval(t, name)

	var postErr error
	assert.WaitUntil(t, "every request to complete", func() bool {
		if postErr == nil {
			postErr = l.fillQueues()
		}
		l.poll()
		return postErr != nil && l.completed == l.posted
	})
	assert.Error(t, postErr, hw.ErrNoDevice, "was removed")
	assert.Error(t, assert.Err(l.dev.NewPD()), hw.ErrNoDevice, "was removed")
	assert.Error(t, assert.Err(l.dev.Counters(1)), hw.ErrNoDevice, "was removed")
	assert.Equal(t, "the port", assert.Must(l.dev.Port(1))(t).State, hw.PortDown)
	waitForEvent(t, l.dev, hw.Event{Kind: hw.EventQPFatal, Num: uint32(l.qp.Num())})
	waitForEvent(t, l.dev, hw.Event{Kind: hw.EventPortDown, Num: 1})
	assert.OK(t, l.qp.Close())
	l.poll() // Any further completion is a duplicate.
	assert.Equal(t, "completed requests", l.completed, l.posted)
	assert.OK(t, l.dev.Close())
	assert.OK(t, assert.Receive(t, "the removal", removed))
}

func waitForEvent(t *testing.T, dev hw.Device, expected hw.Event) {
	t.Helper()
	for event := dev.NextEvent(); event != expected; event = dev.NextEvent() {
		if event.Kind == hw.EventNone {
			assert.Receive(t, fmt.Sprint("the event ", expected), dev.Notify())
		}
	}
}

// TestRemovalTerminatesConnections removes the device while an idle engine has receives
// posted.
func TestRemovalTerminatesConnections(t *testing.T) {
	name, _ := newRXE(t, 2)
	s := newService(t, name, engine.ListenConfig{})
	active, passive := s.connect(engine.ConnConfig{})
	side := enginetest.NewConnFixture(t, s.server, passive)
	inbox := side.SubscribeRecorder()
	side.PostRecvs(1, 2, 3)
	// The command blocks until this process exits, because librdmacm keeps the device open.
	runShell(t, "rdma link delete "+name+" >/dev/null 2>&1 &")

	inbox.ExpectCompletions(hw.Flushed, 1, 2, 3)
	for _, c := range []*engine.Conn{active, passive} {
		assert.Receive(t, "a connection to close", c.Done())
	}
	assert.Error(t, assert.Err(s.listener.Next(assert.Context(t))), hw.ErrNoDevice, "was removed")
	assert.Error(t, assert.Receive(t, "Dial", s.dial(engine.ConnConfig{})).Err, hw.ErrNoDevice, "was removed")
	enginetest.Close(t, s.server)
	inbox.ExpectNoMore()
}

func TestGIDsAndPortState(t *testing.T) {
	name, iface := newRXE(t, 3)
	dev := assert.Must(verbs.Open(verbs.Config{Name: name}))(t)
	defer func() { assert.OK(t, dev.Close()) }()
	pd := assert.Must(dev.NewPD())(t)
	hasGID := func(addr string) bool {
		return slices.Contains(assert.Must(dev.Port(1))(t).GIDs, netip.MustParseAddr(addr).As16())
	}
	chooseGID := func(near string) string {
		port := assert.Must(dev.Port(1))(t)
		return wire.AddrOf(port.GIDs[assert.Must(port.ChooseGID(netip.MustParseAddr(near)))(t)]).String()
	}

	// A VLAN interface in another namespace adds its address to the same GID table.
	runShell(t, fmt.Sprintf(`ip netns add other; ip link add link %[1]s name vlan5 type vlan id 5; ip link set vlan5 netns other up
		ip -n other address add 10.80.0.1/24 dev vlan5; ip address add fd79::1/64 dev %[1]s nodad
		until grep -qs ffff:0a50:0001 /sys/class/infiniband/%[2]s/ports/1/gids/?; do sleep 0.1; done`, iface, name))
	assert.WaitUntil(t, "the new GID", func() bool { return hasGID("fd79::1") })
	assert.Equal(t, "has the other namespace's GID", hasGID("10.80.0.1"), false)
	assert.Equal(t, "chosen GIDs", []string{chooseGID("10.80.0.2"), chooseGID("fd79::2")}, []string{"10.79.3.1", "fd79::1"})

	port := assert.Must(dev.Port(1))(t)
	path := hw.Path{Global: true, GIDIndex: uint8(assert.Must(port.ChooseGID(netip.Addr{}))(t)), DGID: netip.MustParseAddr("fd79::2").As16()}
	assert.Error(t, assert.Err(pd.NewAH(1, path)), hw.ErrUnreachable, "the same version of IP")

	runShell(t, "ip link set "+iface+" down")
	waitForEvent(t, dev, hw.Event{Kind: hw.EventPortDown, Num: 1})
	assert.Error(t, assert.Err(pd.NewAH(1, path)), hw.ErrUnreachable, "ip link set "+iface+" up")
	runShell(t, "ip link set "+iface+" up")
	waitForEvent(t, dev, hw.Event{Kind: hw.EventPortActive, Num: 1})
}
