package main

import (
	"cmp"

	"github.com/spf13/pflag"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/engine/config"
)

// deviceFlags are the flags of every command that opens a device. After load,
// Engine is ready for engine.Open.
type deviceFlags struct {
	config.Settings
	port        int // 0 selects port 1
	gidIndex    int
	hasGIDIndex bool // --gid-index was set
	configPath  string
}

func (d *deviceFlags) defineFlags(f *pflag.FlagSet) {
	e := &d.Engine
	f.StringVarP(&e.Device, "ib-dev", "d", "", "`device`: shm, udp, udp:ADDR, udp:IFACE, eth:IFACE, or a kernel device such as mlx5_0 (default shm)")
	f.VarP(newValue(&d.port, "N", parseCount), "ib-port", "i", "port of the device (default 1)")
	f.IntVarP(&d.gidIndex, "gid-index", "x", 0, "use a global route header, with the GID at this index (default the GID that matches the peer's address)")
	f.StringVar(&e.Format, "format", "", "`layout` of the software HCA's rings: mlx5, mlx4 or mthca (default mlx5)")
	f.BoolVar(&e.Direct, "direct", false, "write an mlx5 or mlx4 adapter's rings directly, not through rdma-core")
	f.StringVar(&d.configPath, "config", "", "load settings from a TOML `FILE`, as \"dpeng tune\" writes it; flags override it")
}

// load reads the --config file, and overrides its settings with the flags that were set.
func (d *deviceFlags) load(f *pflag.FlagSet) error {
	d.hasGIDIndex = f.Changed("gid-index")
	if d.configPath == "" {
		return nil
	}
	flags := d.Engine
	file, err := config.Load(d.configPath)
	if err == nil && flags.Device == "" {
		err = file.CheckDevice()
	}
	if err != nil {
		return bench.BadInput(err)
	}
	d.Settings = file.Settings
	e := &d.Engine
	e.Device, e.Format = cmp.Or(flags.Device, e.Device), cmp.Or(flags.Format, e.Format)
	if f.Changed("direct") {
		e.Direct = flags.Direct
	}
	return nil
}

func (d *deviceFlags) adapter() bench.Adapter {
	e := d.Engine
	a := bench.Adapter{Device: e.Device, Format: e.Format, Direct: e.Direct, Port: d.port}
	if d.hasGIDIndex {
		a.GIDIndex = &d.gidIndex
	}
	return a
}
