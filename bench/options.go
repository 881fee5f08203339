package bench

import (
	"errors"
	"log/slog"
	"os"
	"runtime/pprof"

	"github.com/dpeng/dpeng/bench/internal/cpu"
)

// Options are the settings that client and server choose independently. The zero value
// selects the defaults.
type Options struct {
	Adapter
	// CPUs pins every thread of the client to the first CPU, and of the server to the last.
	CPUs []int
	// CPUProfile, if set, is the path prefix of two pprof files. Their suffixes are
	// ".client.pprof" and ".server.pprof".
	CPUProfile string
	// Intervals enables [Result].Intervals.
	Intervals bool
	// Logger receives the start and the outcome of each run that [Serve] handles.
	Logger *slog.Logger `json:"-"`
}

// A side is the client or the server.
type side string

const (
	clientSide side = "client"
	serverSide side = "server"
)

// runPinned runs f with the process pinned to the CPU of side s, if o.CPUs is set.
func (o Options) runPinned(s side, f func() error) error {
	if len(o.CPUs) == 0 {
		return f()
	}
	num := o.CPUs[0]
	if s == serverSide {
		num = o.CPUs[len(o.CPUs)-1]
	}
	err := cpu.Pinned(num, f)
	if errors.Is(err, cpu.ErrUnavailable) {
		return BadInput(err)
	}
	return err
}

// runAs runs f with the CPU affinity and the CPU profile of side s.
func (o Options) runAs(s side, f func() error) error {
	if o.CPUProfile == "" {
		return o.runPinned(s, f)
	}
	file, err := os.Create(o.CPUProfile + "." + string(s) + ".pprof")
	if err != nil {
		return BadInput(err)
	}
	if err = pprof.StartCPUProfile(file); err == nil {
		err = o.runPinned(s, f)
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}
