package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/internal/sysfs"
)

// deviceEntry is the description of a device that "dpeng devices" prints.
type deviceEntry struct {
	Name         string      `json:"name"`
	Error        string      `json:"error,omitempty"`  // why it cannot be used
	Driver       string      `json:"driver,omitempty"` // of a kernel device
	RingFormat   string      `json:"ring_format,omitempty"`
	GUID         string      `json:"guid,omitempty"`
	Capabilities []string    `json:"capabilities,omitempty"`
	Limits       limits      `json:"limits,omitzero"`
	Ports        []portEntry `json:"ports,omitempty"`
}

// limits is hw.Limits with JSON keys.
type limits struct {
	QPs            int `json:"qps"`
	CQs            int `json:"cqs"`
	MRs            int `json:"mrs"`
	QueueDepth     int `json:"queue_depth"`
	CQDepth        int `json:"cq_depth"`
	SGEs           int `json:"sges"`
	MaxInlineData  int `json:"inline"`
	MaxMessageSize int `json:"message"`
	MaxRDAtomic    int `json:"reads"`
}

func newDevicesCommand() *cobra.Command {
	var (
		asJSON, verbose bool
		selectedName    string
	)
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "List devices and their ports",
		Long: `List devices, one line per port, with the port's state and default GID.
With -v, also print each device's GUID, capabilities, limits and all its GIDs.`,
		Args: cobra.NoArgs,
		RunE: wrapRunErrors(func(cmd *cobra.Command, _ []string) error {
			names := engine.Devices()
			if selectedName != "" {
				names = []string{selectedName}
			}
			entries := make([]deviceEntry, len(names))
			for i, name := range names {
				if err := entries[i].describe(name); err != nil {
					if selectedName != "" {
						return err
					}
					entries[i].Error = err.Error()
				}
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), map[string]any{"format": 1, "devices": entries})
			}
			if verbose {
				return printDeviceDetails(cmd.OutOrStdout(), entries)
			}
			return printPortLines(cmd.OutOrStdout(), entries)
		}),
	}
	cmd.Flags().StringVarP(&selectedName, "ib-dev", "d", "", "describe only this device")
	cmd.Flags().BoolVarP(&verbose, "verbose", "v", false, "also print capabilities, limits and all GIDs")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON document, with everything that -v prints")
	return cmd
}

func (e *deviceEntry) describe(name string) (err error) {
	e.Name = name
	device, err := engine.OpenDevice(engine.Config{Device: name})
	kernel, sysfsErr := sysfs.Find(sysfs.Host, name)
	if sysfsErr == nil {
		e.Driver = kernel.Driver
	}
	if err != nil && sysfsErr == nil {
		return errors.Join(err, e.describeFromSysfs(kernel))
	} else if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, device.Close()) }()

	info := device.Info()
	e.RingFormat, e.GUID, e.Limits = info.Format, fmt.Sprintf("%016x", info.GUID), limits(info.Limits)
	e.Capabilities = []string{"rc"}
	if info.Caps != 0 {
		e.Capabilities = append(e.Capabilities, strings.Split(info.Caps.String(), ",")...)
	}
	for portNumber := 1; portNumber <= info.Ports; portNumber++ {
		p, err := device.Port(portNumber)
		if err != nil {
			return err
		}
		entry := newPortEntry(portNumber, &p)
		if err := checkPortUsable(device, &entry, &p); err != nil {
			entry.Error = err.Error()
		}
		e.Ports = append(e.Ports, entry)
	}
	return nil
}

// describeFromSysfs describes a kernel device that could not be opened.
func (e *deviceEntry) describeFromSysfs(kernel *sysfs.Device) error {
	e.GUID = fmt.Sprintf("%016x", kernel.GUID)
	ports, err := kernel.Ports()
	for i := range ports {
		e.Ports = append(e.Ports, newPortEntry(i+1, &ports[i]))
	}
	return err
}

// printPortLines prints one line per port, and one for a device whose ports are unknown.
func printPortLines(out io.Writer, entries []deviceEntry) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, e := range entries {
		if len(e.Ports) == 0 {
			fmt.Fprintf(w, "%s\t-\t%s\n", e.Name, formatUnusable(e.Error))
		}
		for _, p := range e.Ports {
			fmt.Fprintf(w, "%s\tport %d\t%s", e.Name, p.Port, p.formatAttributes())
			if p.Error == "" {
				fmt.Fprintf(w, ", GID %v", p.GIDs[p.DefaultGIDIndex])
			}
			if reason := cmp.Or(e.Error, p.Error); reason != "" {
				fmt.Fprintf(w, "; %s", formatUnusable(reason))
			}
			fmt.Fprintln(w)
		}
	}
	return w.Flush()
}

// formatUnusable formats reason, which may be several joined errors, as one line.
func formatUnusable(reason string) string {
	return "cannot be used: " + strings.ReplaceAll(reason, "\n", "; ")
}

func printDeviceDetails(out io.Writer, entries []deviceEntry) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, e := range entries {
		fmt.Fprintln(w, e.Name)
		for _, field := range [][2]string{{"cannot be used", e.Error}, {"driver", e.Driver}, {"GUID", e.GUID}, {"ring format", e.RingFormat}} {
			if field[1] != "" {
				fmt.Fprintf(w, "  %s\t%s\n", field[0], field[1])
			}
		}
		if l := e.Limits; e.Error == "" {
			fmt.Fprintf(w, "  capabilities\t%s\n", strings.Join(e.Capabilities, " "))
			fmt.Fprintf(w, "  objects\t%d QPs, %d CQs, %d regions\n", l.QPs, l.CQs, l.MRs)
			fmt.Fprintf(w, "  queues\t%d requests, %d completions, %d outstanding reads\n", l.QueueDepth, l.CQDepth, l.MaxRDAtomic)
			fmt.Fprintf(w, "  messages\t%d bytes, %d inline, %d SGEs\n", l.MaxMessageSize, l.MaxInlineData, l.SGEs)
		}
		for _, p := range e.Ports {
			p.printDetails(w)
		}
	}
	return w.Flush()
}
