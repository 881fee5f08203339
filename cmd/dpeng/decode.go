package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/hw/wire/capture"
)

func newDecodeCommand() *cobra.Command {
	var (
		asJSON bool
		ports  []uint
	)
	cmd := &cobra.Command{
		Use:   "decode FILE",
		Short: "List the RDMA packets of a capture and check their CRCs",
		Long: "List the InfiniBand, RoCEv1 and RoCEv2 packets of a pcap or pcapng file and check their CRCs.\n" +
			"The file may be gzipped. - is standard input.",
		Args: cobra.ExactArgs(1),
		RunE: wrapRunErrors(func(cmd *cobra.Command, args []string) error {
			in := cmd.InOrStdin()
			if args[0] != "-" {
				file, err := os.Open(args[0])
				if err != nil {
					return bench.BadInput(err)
				}
				defer func() { _ = file.Close() }() // The file is read-only.
				in = file
			}
			reader, err := capture.NewReader(in)
			if err != nil {
				return bench.BadInput(fmt.Errorf("%s: %w", args[0], err))
			}
			for _, port := range ports {
				if port == 0 || port > math.MaxUint16 {
					return bench.BadInput(fmt.Errorf("--udp-port is %d, expected 1 to 65535", port))
				}
				reader.Ports = append(reader.Ports, uint16(port))
			}
			printer := packetPrinter{out: bufio.NewWriter(cmd.OutOrStdout()), stderr: cmd.ErrOrStderr(), asJSON: asJSON}
			return printer.printAll(cmd.Context(), reader)
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON document")
	cmd.Flags().UintSliceVar(&ports, "udp-port", nil, "decode datagrams to these `ports` as RoCEv2, in addition to 4791")
	cmd.Flags().Lookup("udp-port").DefValue = ""
	return cmd
}

// A packetPrinter prints each packet as it is read, because a capture may not fit in memory.
type packetPrinter struct {
	out    *bufio.Writer // retains its first error for Flush
	stderr io.Writer
	asJSON bool
	start  time.Time // timestamp of the first packet
}

func (printer *packetPrinter) printAll(ctx context.Context, reader *capture.Reader) error {
	if err := printer.writeJSON(`{"format": 1, "packets": [`, nil); err != nil {
		return err
	}
	for separator := "\n  "; ctx.Err() == nil; separator = ",\n  " {
		p, err := reader.Next()
		if err != nil {
			return printer.finish(reader.Summary(), err)
		}
		if printer.asJSON {
			err = printer.writeJSON(separator, newPacketEntry(&p))
		} else {
			err = printer.printLine(&p)
		}
		if err != nil {
			return err
		}
	}
	return printer.finish(reader.Summary(), ctx.Err())
}

// finish prints the summary. readErr is the error that stopped reading: io.EOF if the
// capture is complete.
func (printer *packetPrinter) finish(s capture.Summary, readErr error) error {
	complete := errors.Is(readErr, io.EOF)
	err := cmp.Or(printer.writeJSON("\n], \"summary\": ", decodeSummary(s)), printer.writeJSON(`, "complete": `, complete), printer.writeJSON("}\n", nil))
	if !printer.asJSON {
		fmt.Fprintf(printer.out, "RDMA packets: %d (%d good, %d bad, %d unchecked); frames read: %d\n", s.Packets, s.Good, s.Bad, s.Unchecked, s.Frames)
	}
	if err = cmp.Or(err, printer.out.Flush()); err != nil {
		return err
	}
	if s.UnknownLinkType > 0 {
		fmt.Fprintf(printer.stderr, "dpeng: frames skipped for a link type other than Ethernet, Linux cooked, raw IP or InfiniBand: %d\n", s.UnknownLinkType)
	}
	switch {
	case complete:
	case errors.Is(readErr, capture.ErrTruncated): // For example, tcpdump was killed or is still running.
		fmt.Fprintln(printer.stderr, "dpeng:", readErr)
	case errors.Is(readErr, capture.ErrCorrupt):
		return bench.BadInput(readErr)
	default:
		return readErr
	}
	return nil
}

// writeJSON writes text, and then value unless it is nil. It does nothing without --json.
func (printer *packetPrinter) writeJSON(text string, value any) (err error) {
	if !printer.asJSON {
		return nil
	}
	var encoded []byte
	if value != nil {
		if encoded, err = json.Marshal(value, jsonOptions); err != nil {
			return err
		}
	}
	_, err = fmt.Fprintf(printer.out, "%s%s", text, encoded)
	return err
}
