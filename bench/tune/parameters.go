package tune

import (
	"runtime"
	"time"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/config"
)

// defaultSettings returns the explicit values of the settings that apply without a file.
func defaultSettings(a bench.Adapter) config.Settings {
	return config.Settings{
		Engine: engine.Config{
			Device: a.Device, Format: a.Format, Direct: a.Direct,
			Pollers: engine.DefaultPollers, Spin: engine.DefaultSpin, Batch: engine.DefaultBatch,
		},
		Send: config.Send{List: config.DefaultList, Inline: -1},
	}
}

// A parameter is a tunable setting, with one setter for each candidate value.
type parameter struct {
	name    string
	setters []func(*config.Settings)
}

func newParameter[T any](name string, field func(*config.Settings) *T, values ...T) parameter {
	p := parameter{name: name}
	for _, v := range values {
		p.setters = append(p.setters, func(s *config.Settings) { *field(s) = v })
	}
	return p
}

// listParameters returns the parameters for messages of size bytes, in descending
// order of effect.
func listParameters(size int) []parameter {
	var pollers []int
	for n := 2; n <= min(runtime.NumCPU(), 8); n *= 2 {
		pollers = append(pollers, n)
	}
	return []parameter{
		newParameter("spin", func(s *config.Settings) *time.Duration { return &s.Engine.Spin }, 5*time.Millisecond, 20*time.Microsecond, -1),
		newParameter("post_list", func(s *config.Settings) *int { return &s.Send.List }, 256, 16, 4, 1),
		newParameter("signal_every", func(s *config.Settings) *int { return &s.Send.SignalEvery }, 64, 16, 4, 1),
		newParameter("inline", func(s *config.Settings) *int { return &s.Send.Inline }, size),
		newParameter("batch", func(s *config.Settings) *int { return &s.Engine.Batch }, 1024, 256, 16, 4),
		newParameter("pollers", func(s *config.Settings) *int { return &s.Engine.Pollers }, pollers...),
	}
}
