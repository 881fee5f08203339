package engine

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/hw/soft/fault"
	"github.com/dpeng/dpeng/internal/recovery"
)

// Config describes an engine. The zero value is valid. Package engine/config
// loads one from a file.
type Config struct {
	// Device names the HCA. The software HCA is named by a comma-separated list
	// of its ports:
	//
	//	shm[:FABRIC]        this user's processes on this host; the default
	//	udp[:ADDR[:PORT]]   RoCEv2 on a UDP socket; without ADDR, on loopback
	//	udp:IFACE[:PORT]    likewise, on an interface's addresses
	//	eth:IFACE[:VLAN]    RoCEv1 on a packet socket; needs CAP_NET_RAW
	Device string
	// Format is the ring format that the software HCA emulates: "mlx5", the default,
	// "mlx4" or "mthca". The two sides of a connection may differ.
	Format string
	// Direct makes dpeng write the rings and doorbells of an mlx5 or mlx4 kernel
	// device itself, with no call into C on the data path.
	Direct bool
	// Capture, if set, is called with each frame that a port sends or receives,
	// and slows the port. Pollers call it, one at a time. It must not retain frame or call
	// the engine. Package hw/wire/capture writes frames to a file.
	Capture func(link hw.LinkLayer, frame []byte)
	// Faults injects packet loss, link flaps and other faults into the software HCA's links.
	Faults fault.Link

	// Pollers is the number of polling goroutines, and so of handlers that can run
	// concurrently. The default is 1. A poller whose handler blocks is replaced.
	Pollers int
	// Spin is how long an idle poller busy-polls before it sleeps. The
	// default is 200µs. A negative value makes it sleep as soon as it is idle.
	Spin time.Duration
	// Batch is the maximum number of completions in one message. The default is 64.
	Batch int

	// Logger receives the errors that no call can return. By default only recovered panics
	// are logged, to [slog.Default]. Its handler is called with device locks held, and must
	// not call the engine. A panic in the handler is recovered and reported on stderr.
	Logger *slog.Logger
	// System is the actor system for the engine's actors. By default the engine creates one.
	System *actor.ActorSystem
}

// The defaults for the zero fields of a [Config].
const (
	DefaultPollers = 1
	DefaultSpin    = 200 * time.Microsecond
	DefaultBatch   = 64
)

const (
	maxPollers = 1024
	maxBatch   = 1 << 16
)

// withDefaults returns c with the default in every zero field except System, and validates it.
func (c Config) withDefaults() (Config, error) {
	c.Device = cmp.Or(c.Device, "shm")
	c.Pollers = cmp.Or(c.Pollers, DefaultPollers)
	c.Spin = cmp.Or(c.Spin, DefaultSpin)
	c.Batch = cmp.Or(c.Batch, DefaultBatch)
	c.Logger = recovery.GuardLogger(cmp.Or(c.Logger, slog.New(slog.DiscardHandler)))
	switch _, err := soft.FormatNamed(c.Format); {
	case err != nil:
		return c, err
	case c.Pollers < 1 || c.Pollers > maxPollers:
		return c, fmt.Errorf("%w: Pollers is %d, expected 1 to %d", hw.ErrInvalid, c.Pollers, maxPollers)
	case c.Batch < 1 || c.Batch > maxBatch:
		return c, fmt.Errorf("%w: Batch is %d, expected 1 to %d", hw.ErrInvalid, c.Batch, maxBatch)
	}
	return c, nil
}

// Check returns the error that [Open] would return for c before it opens the device.
func (c Config) Check() error {
	_, err := c.withDefaults()
	return err
}
