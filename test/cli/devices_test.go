package cli_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

type deviceEntry struct {
	Name, Error string
	Ports       []struct {
		Error   string
		LID     int
		UDPPort int `json:"udp_port"`
		GIDs    []string
	}
}

func (p *process) decodeDevices() map[string]deviceEntry {
	p.t.Helper()
	var listing struct{ Devices []deviceEntry }
	p.expectExit(0, "").decodeJSON(&listing)
	byName := map[string]deviceEntry{}
	for _, d := range listing.Devices {
		byName[d.Name] = d
	}
	return byName
}

func TestDevicesPrintsOneLinePerPort(t *testing.T) {
	text := startCommand(t, "devices -d shm,udp:127.0.0.1:0").expectExit(0, "").stdout.String()
	expected := regexp.MustCompile(`^shm,udp:127\.0\.0\.1:0  port 1  active, InfiniBand, MTU 4096, LID \d+, GID fe80:\S+\n` +
		`shm,udp:127\.0\.0\.1:0  port 2  active, Ethernet, MTU 4096, UDP port \d+, GID \S*127\.0\.0\.1\n$`)
	if !expected.MatchString(text) {
		t.Errorf("output is:\n%s\nexpected it to match %v", text, expected)
	}
}

func TestDevicesVerbosePrintsLimitsAndGIDs(t *testing.T) {
	text := startCommand(t, "devices -v -d shm,udp:127.0.0.1:0").expectExit(0, "").stdout.String()
	assert.Contains(t, text, "GUID", "ring format", "capabilities", " QPs, ", " SGEs")
	assert.Contains(t, text, "active, InfiniBand, MTU 4096, LID ")
	assert.Contains(t, text, "active, Ethernet, MTU 4096, UDP port ")
	assert.Contains(t, text, "127.0.0.1 (default)")
}

func TestDevicesListsAllInterfacesWithoutSendingPackets(t *testing.T) {
	host, other := netlab.NewHostPair(t, 1500)
	// Count the packets that reach the other host, except for the kernel's own ICMPv6.
	other.Run("nft", `table netdev t { chain in { type filter hook ingress device eth0 priority 0; meta l4proto ipv6-icmp accept; counter; }; }`)
	devices := startOnHost(t, host, "devices --json").decodeDevices()
	assert.Equal(t, "devices", len(devices), 5)
	for name, udpPort := range map[string]int{"shm": 0, "udp": 4791, "udp:lo": 4791, "udp:eth0": 4791, "eth:eth0": 0} {
		d := devices[name]
		assert.Equal(t, name+": error and ports", []any{d.Error, len(d.Ports)}, []any{"", 1})
		port := d.Ports[0]
		assert.Equal(t, name+": error, UDP port, has a LID, has a GID",
			[]any{port.Error, port.UDPPort, port.LID != 0, len(port.GIDs) > 0}, []any{"", udpPort, name == "shm", true})
	}
	assert.Contains(t, other.Run("nft", "list", "ruleset"), "counter packets 0 ")
}

func TestDevicesReportsWhyDeviceIsUnusable(t *testing.T) {
	host, _ := netlab.NewHostPair(t, 1500)
	portOwner := startOnHost(t, host, "bench send-lat -a -D 1 -d udp:lo")
	portOwner.waitForOutput(&portOwner.stdout, "send-lat")
	host.Run("ip", "link", "set", "eth0", "down")
	devices := startOnHost(t, host, "devices --json").decodeDevices()
	assert.Contains(t, devices["udp:lo"].Error, "address already in use")
	for _, name := range []string{"udp:eth0", "eth:eth0"} {
		assert.Contains(t, devices[name].Ports[0].Error, "ip link set eth0 up")
	}

	text := startOnHost(t, host, "devices").expectExit(0, "").stdout.String()
	lineByName := map[string]string{}
	for line := range strings.Lines(text) {
		lineByName[strings.Fields(line)[0]] = line
	}
	assert.Equal(t, "line count", strings.Count(text, "\n"), len(devices))
	assert.Contains(t, lineByName["udp:lo"], "cannot be used: ", "address already in use")
	assert.Contains(t, lineByName["eth:eth0"], "port 1", "cannot be used: ", "ip link set eth0 up")
}
