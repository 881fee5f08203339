package baseline

import (
	"cmp"
	"fmt"
	"io"
	"text/tabwriter"
)

// WriteMarkdown writes a table with a line for each row and placement.
func WriteMarkdown(out io.Writer, outcomes []Outcome) error {
	w := tabwriter.NewWriter(out, 0, 0, 1, ' ', 0)
	writeLine := func(cells ...any) {
		for _, cell := range cells {
			fmt.Fprintf(w, "| %v\t", cell)
		}
		fmt.Fprintln(w, "|")
	}
	writeLine("Workload", "Cores", "Pairs", "dpeng", "UCX", "Ratio", "Go TCP", "Hardware limit", "UCX's best", "Go TCP's best")
	writeLine("---", "---", "--:", "--:", "--:", "--:", "--:", "--:", "---", "---")
	discardedCount := 0
	for _, o := range outcomes {
		discardedCount += o.DiscardedPairCount
		measured := false
		for _, placement := range Placements() {
			if s := o.ByPlacement[placement]; len(s.Dpeng) > 0 {
				measured = true
				formatMedian := func(p Baseline) string { return o.formatSample(median(s.Baselines[p])) }
				writeLine(o.Name, placement, len(s.Dpeng), o.formatSample(median(s.Dpeng)), formatMedian(UCX), o.formatRatio(s.Ratio()),
					formatMedian(TCP), formatMedian(HardwareLimit), cmp.Or(s.bestVariant[UCX].name, emptyCell), cmp.Or(s.bestVariant[TCP].name, emptyCell))
			}
		}
		if !measured {
			writeLine(o.Name, emptyCell, 0, emptyCell, emptyCell, emptyCell, emptyCell, emptyCell, emptyCell, emptyCell)
		}
	}
	fmt.Fprintf(w, "\nValues and ratios are medians. Pairs discarded because the CPU placement changed: %d.\n", discardedCount)
	return w.Flush()
}

const emptyCell = "-"

// formatSample formats a sample as a latency, bandwidth or message rate, depending on r.
func (r Row) formatSample(sample float64) string {
	switch {
	case sample == 0:
		return emptyCell
	case r.Test.IsLatency():
		return fmt.Sprintf("%.3f µs", sample/1e3)
	case r.Size >= 64<<10:
		return fmt.Sprintf("%.1f GB/s", sample*float64(r.Size)/1e9)
	default:
		return fmt.Sprintf("%.2f M/s", sample/1e6)
	}
}

func (r Row) formatRatio(ratio float64) string {
	referenceName := map[Baseline]string{UCX: "UCX's", TCP: "TCP's"}[r.reference()]
	switch {
	case ratio == 0:
		return emptyCell
	case r.Test.IsLatency():
		return fmt.Sprintf("%.2f× %s time", ratio, referenceName)
	default:
		return fmt.Sprintf("%.2f× %s rate", ratio, referenceName)
	}
}
