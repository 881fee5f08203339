package baseline

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/bench/internal/cpu"
	"github.com/dpeng/dpeng/bench/internal/harness/child"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// A workload is a row implemented as an ordinary Go client and server, in two processes.
type workload struct {
	Size   int
	Echo   bool
	Level  Level
	Device string // empty for TCP
}

func newWorkload(row Row, device string) workload {
	return workload{row.Size, row.Test.IsLatency(), row.Level, device}
}

// An affinity calls a function with the process restricted to a set of CPUs.
type affinity func(func() error) error

func pinToCPU(num int) affinity { return func(f func() error) error { return cpu.Pinned(num, f) } }

// newTCPVariants returns the CPU affinities to try for the two processes. A blocked
// reader's CPU goes idle, and waking it can cost more than sharing one CPU.
func newTCPVariants(row Row, cpus CPUs) []variant {
	work, unpinned := newWorkload(row, ""), func(f func() error) error { return f() }
	return []variant{
		{"two CPUs", work.newRunner(pinToCPU(cpus[0]), pinToCPU(cpus[1]))},
		{"one CPU", work.newRunner(pinToCPU(cpus[0]), pinToCPU(cpus[0]))},
		{"unpinned", work.newRunner(unpinned, unpinned)},
	}
}

func (w workload) newRunner(clientAffinity, serverAffinity affinity) runner {
	return func(ctx context.Context, d time.Duration) (sample float64, err error) {
		var server *child.Process
		err = serverAffinity(func() (err error) {
			server, err = workloadServer.Start(w)
			return err
		})
		if server == nil {
			return 0, err
		}
		err = errors.Join(err, clientAffinity(func() (err error) {
			sample, err = w.runClient(ctx, server.Conn, d)
			return err
		}))
		return sample, errors.Join(err, server.Close())
	}
}

var workloadServer = child.Register("go", func(control net.Conn, w workload) error {
	switch ctx := context.Background(); {
	case w.Device == "" && w.Level == Blocking:
		return w.serveTCPReads(control)
	case w.Device == "":
		return w.serveStream(control)
	case w.Level == Blocking:
		return w.withEngine(func(e *engine.Engine) error { return w.serveBlocking(ctx, e, control) })
	default:
		return w.withEngine(func(e *engine.Engine) error { return w.serveNetConn(e, control) })
	}
})

func (w workload) runClient(ctx context.Context, control *net.TCPConn, d time.Duration) (sample float64, err error) {
	if w.Device == "" && w.Level != Blocking {
		return w.runStreamClient(control, d)
	}
	var address netip.AddrPort
	if err := json.UnmarshalDecode(jsontext.NewDecoder(control), &address); err != nil {
		return 0, err
	}
	if w.Device == "" {
		return w.runTCPReadClient(address, d)
	}
	runClient := w.runNetConnClient
	if w.Level == Blocking {
		runClient = w.runBlockingClient
	}
	err = w.withEngine(func(e *engine.Engine) (err error) {
		sample, err = runClient(ctx, e, address.String(), d)
		return err
	})
	return sample, err
}

func (w workload) withEngine(f func(*engine.Engine) error) error {
	e, err := engine.Open(engine.Config{Device: w.Device})
	if err != nil {
		return err
	}
	return errors.Join(f(e), e.Close(context.Background()))
}

// sendAddress sends the client the address to dial. If e is not nil and its port 1
// is Ethernet, the IP address is replaced by that of the port's first GID.
func sendAddress(control net.Conn, e *engine.Engine, address netip.AddrPort) error {
	if e != nil {
		port, _ := e.Port(1) // Every device has port 1.
		info, err := port.Info()
		if err != nil {
			return err
		}
		if info.LinkLayer == hw.Ethernet {
			address = netip.AddrPortFrom(wire.AddrOf(info.GIDs[0]), address.Port())
		}
	}
	return json.MarshalEncode(jsontext.NewEncoder(control), address)
}

// closeOnEOF closes conn if err is io.EOF, and otherwise returns err.
func closeOnEOF(conn net.Conn, err error) error {
	if !errors.Is(err, io.EOF) {
		return err
	}
	return conn.Close()
}
