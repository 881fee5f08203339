// Package soak loads a device for hours with a seeded mix of operations and sizes,
// verifies every byte, and checks that every work request completes exactly once.
//
// Each process is a node, with a link to every other host. A link has Config.QPs
// connection slots. Each slot has a TCP control channel, over which it opens one
// connection after another; their sequence number is the generation. A connection is an
// RC QP and an auxiliary UC or UD QP on both sides, with their own CQ and memory.
//
// A connection runs a number of rounds. In a round the initiator posts a list of
// operations and a final barrier send, and both sides then verify their buffers. Both
// derive the round from the seed, so each knows the expected value of every byte without
// exchanging it.
package soak

import (
	"cmp"
	"math/rand/v2"
	"time"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/bench/internal/harness/hostlist"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw/soft/fault"
)

// Config describes a soak. The zero value selects the defaults.
type Config struct {
	bench.Adapter
	// Pollers, Spin and Batch are as in engine.Config.
	Pollers int
	Spin    time.Duration
	Batch   int

	// Peers lists every host as HOST or HOST:PORT, including this one, in the same order
	// on each: see [LoadPeers]. If it is nil, the only peer is a second process, which
	// requires the program to call [bench.ServeIfChild].
	Peers []string
	// Wait is how long the peers have to start. The default is a minute.
	Wait time.Duration

	Duration time.Duration // default a minute
	Seed     uint64        // default random
	QPs      int           // connections per link; default 32 over all links, and at least 2 on each
	Size     int           // of the largest message; default 1 MiB
	// Stall is how long a connection may go without a completion. The default is 30 s.
	// A larger value, for overloaded hosts, raises the 500 ms ACK timeout in proportion.
	Stall time.Duration

	// Faults are injected into this host's device, which must be the software HCA.
	Faults fault.Link
	// Kill is the mean time between two kills of the second process.
	Kill time.Duration
	// Defect, if set, is injected to show that the soak detects it.
	Defect Defect

	// Opened, if set, is called with an empty result before the load starts. The log
	// that it returns, if any, receives the latency samples of each interval.
	Opened func(*Result) (*hlog.Writer, error) `json:"-"`
	// Progress, if set, is called every second with the result so far.
	Progress func(*Result) `json:"-"`
}

const (
	// DefaultDuration is the default of [Config].Duration.
	DefaultDuration = time.Minute
	// DefaultPort is the TCP port of a peer whose entry has none.
	DefaultPort = hostlist.DefaultPort
)

// LoadPeers expands a host list into the form of [Config].Peers. list holds up to 4,096
// HOST or HOST:PORT entries, separated by commas, spaces or newlines, with optional Slurm
// ranges such as node[01-16,20]. @FILE reads the list from a file, which may be an MPI
// host file. An entry without a port gets defaultPort, or DefaultPort if that is 0.
// Any error matches [bench.ErrInput].
func LoadPeers(list string, defaultPort uint16) ([]string, error) {
	hosts, err := hostlist.Load(list, defaultPort)
	if err != nil {
		return nil, harness.WrapInputError(err)
	}
	return hostlist.Format(hosts), nil
}

const (
	maxSize        = 1 << 30
	maxConnections = 1 << 14 // that one host initiates
	maxTime        = 365 * 24 * time.Hour
	// maxSeed keeps a default seed exact in JSON readers that use float64.
	maxSeed = 1 << 53
)

// withDefaults fills in every zero field, and validates the others.
func (c Config) withDefaults() (Config, error) {
	links := max(len(c.Peers)-1, 1)
	c.Port = cmp.Or(c.Port, 1)
	c.Wait = cmp.Or(c.Wait, time.Minute)
	c.Duration = cmp.Or(c.Duration, DefaultDuration)
	c.Seed = cmp.Or(c.Seed, 1+rand.Uint64N(maxSeed-1))
	c.QPs = cmp.Or(c.QPs, max(32/links, 2))
	c.Size = cmp.Or(c.Size, 1<<20)
	c.Stall = cmp.Or(c.Stall, 30*time.Second)
	switch {
	case len(c.Peers) == 1:
		return c, harness.InputErrorf("the only peer is %v: list every host, this one included", c.Peers[0])
	case c.QPs < 1 || c.QPs > maxConnections/links:
		return c, harness.InputErrorf("%d QPs to each of %d peers: expected 1 to %d in all", c.QPs, links, maxConnections)
	case c.Size < 1 || c.Size > maxSize:
		return c, harness.InputErrorf("the largest message is %d bytes, expected 1 to %d", c.Size, maxSize)
	case min(c.Wait, c.Duration, c.Stall, c.Kill) < 0 || max(c.Wait, c.Duration, c.Stall, c.Kill) > maxTime:
		return c, harness.InputErrorf("wait is %v, duration %v, stall %v and kill %v: none may be negative or longer than a year", c.Wait, c.Duration, c.Stall, c.Kill)
	case c.Kill > 0 && c.Peers != nil:
		return c, harness.InputErrorf("only a second process on this host can be killed, and not a listed peer")
	case c.Faults.Flap > 0 && c.Faults.LongestOutage() > c.Stall/2:
		return c, harness.InputErrorf("the longest outage is %v, expected at most half of the stall timeout of %v", c.Faults.LongestOutage(), c.Stall)
	case !c.Defect.isValid():
		return c, harness.InputErrorf("unknown defect %q: expected one of %v", c.Defect, defects)
	}
	if err := c.Faults.Check(); err != nil {
		return c, harness.WrapInputError(err)
	}
	return c, checkMemory(2 * links * c.QPs * c.bufferSize())
}

// bufferSize is the size of the RC buffer on one side of a connection.
func (c Config) bufferSize() int { return c.Size + 4096 }

// logInterval is the time between two lines of the HDR log.
func (c Config) logInterval() time.Duration {
	return min(max(c.Duration/600, tickInterval), time.Minute)
}

func (c Config) engineConfig() engine.Config {
	return engine.Config{
		Device: c.Device, Format: c.Format, Direct: c.Direct, Capture: c.Capture, Faults: c.Faults,
		Pollers: c.Pollers, Spin: c.Spin, Batch: c.Batch,
	}
}
