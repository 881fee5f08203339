package main

import (
	"bytes"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/dpeng/dpeng/bench/report"
)

func newReportCommand() *cobra.Command {
	var (
		output outputFlag
		title  string
	)
	cmd := &cobra.Command{
		Use:   "report FILE...",
		Short: "Plot results and HDR logs on one HTML page",
		Long: `Plot results and HDR logs on one HTML page, which needs no network.

A FILE is the --json output or --hlog file of "dpeng bench" or "dpeng soak".
Benchmarks are compared with the first, and the soak results of several hosts
are merged into a matrix.`,
		Example: `  dpeng report before.json after.json -o change.html
  dpeng report soak/*.json soak/*.hlog`,
		Args: cobra.MinimumNArgs(1),
		RunE: wrapRunErrors(func(cmd *cobra.Command, files []string) error {
			if err := output.checkWritable(cmd.Flags(), files...); err != nil {
				return err
			}
			var page bytes.Buffer
			summary, err := report.Write(&page, title, files...)
			if err != nil {
				return err
			}
			// Write the file first: printing raises SIGPIPE if a reader such as head has exited.
			err = output.write(cmd, page.Bytes())
			fmt.Fprint(cmd.OutOrStdout(), summary)
			return err
		}),
	}
	output.defineFlags(cmd.Flags(), "report.html")
	cmd.Flags().StringVar(&title, "title", "dpeng report", "the page's heading")
	return cmd
}
