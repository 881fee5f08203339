package process

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

var signalCount = flag.Int("signal-count", 2, "kills and stops in each of the four runs of TestKillStopAndResume")

// keepAlive is short, so that a stop can exceed it.
const keepAlive = 200 * time.Millisecond

// makeLevelSettings returns connection settings for each API level, for a server on the
// given device.
func makeLevelSettings(server string) (all []ConnSettings) {
	for i, level := range slices.Sorted(maps.Keys(levels)) {
		all = append(all, ConnSettings{Level: level, Address: fmt.Sprint(formatHost(server), ":", 7000+i)})
	}
	return all
}

// One process survives the run. The other is killed and restarted, and either is stopped
// and resumed, while connections of every API level are established, used and closed.
func TestKillStopAndResume(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, client, server string) {
		settings := makeLevelSettings(server)
		for i := range settings {
			settings[i].Timeout, settings[i].KeepAlive = keepAlive, keepAlive
		}
		roles := []role{{client, "StartClientLoop", settings}, {server, "Serve", settings}}
		t.Run("client survives", func(t *testing.T) { injectSignals(t, roles[0], roles[1]) })
		t.Run("server survives", func(t *testing.T) { injectSignals(t, roles[1], roles[0]) })
	})
}

// A role is what a child runs: a client loop or a server, for each of settings.
type role struct {
	device, method string
	settings       []ConnSettings
}

// startChild starts a child in the role, and returns it with its idle resource usage.
func (r role) startChild(t *testing.T) (*child, usage) {
	t.Helper()
	c := startChild(t, options{})
	call[None](c, "OpenEngine", r.device)
	idle := c.getUsage()
	for _, settings := range r.settings {
		call[None](c, r.method, settings)
	}
	if r.method == "Serve" {
		idle = c.getUsage()
	}
	return c, idle
}

func injectSignals(t *testing.T, survivorRole, victimRole role) {
	t.Helper()
	survivor, idle := survivorRole.startChild(t)
	victim, _ := victimRole.startChild(t)
	for i := range *signalCount {
		time.Sleep(rand.N(20 * time.Millisecond))
		if i%2 == 0 {
			victim.getReport()
			victim.killAndWait()
			victim, _ = victimRole.startChild(t)
		} else {
			c := []*child{survivor, victim}[rand.N(2)]
			c.stop()
			time.Sleep(rand.N(2 * keepAlive))
			c.resume()
		}
		if rand.N(4) > 0 || i == *signalCount-1 { // Otherwise the next signal interrupts the recovery.
			survivor.waitForRounds()
		}
	}
	victim.getReport()
	victim.killAndWait()
	if survivorRole.method == "StartClientLoop" {
		call[None](survivor, "StopClientLoop", None{})
	}
	survivor.waitForUsage(idle)
	survivor.getReport()
}

// getReport returns the child's report, and fails the test if it has a violation.
func (c *child) getReport() Report {
	c.t.Helper()
	r := call[Report](c, "GetReport", None{})
	assert.Equal(c.t, "violation", r.Violation, "")
	return r
}

// waitForRounds waits until more rounds have completed at every API level.
func (c *child) waitForRounds() {
	c.t.Helper()
	before := c.getReport()
	for level := range levels {
		assert.WaitUntil(c.t, "rounds of "+level, func() bool { return c.getReport().Rounds[level] > before.Rounds[level]+2 })
	}
}

// formatHost returns the host to dial for a server on device.
func formatHost(device string) string {
	if host, ok := strings.CutPrefix(device, "udp:"); ok {
		return host
	}
	return "127.0.0.1"
}
