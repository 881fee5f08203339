package report

import (
	"fmt"
	"math"

	"github.com/dpeng/dpeng/bench"
)

// changeThreshold is the relative change above which a metric is marked better or worse.
const changeThreshold = 0.1

// A comparisonRow is one metric of one result label, across all runs.
type comparisonRow struct {
	Label, Metric string
	Cells         []comparisonCell // one for each run
}

type comparisonCell struct {
	Value, Change string
	Class         string  // "better", "worse" or empty
	Bar           float64 // width, in percent of the row's largest value
	value         float64
}

// buildComparison compares each result with the first that has the same label. It
// omits rows that only one run has a value for.
func (r *report) buildComparison() (rows []*comparisonRow) {
	var (
		allRows      orderedMap[[2]string, comparisonRow]
		firstByLabel orderedMap[string, []bench.Result]
	)
	for i, run := range r.runs {
		for _, result := range run.Results {
			first := firstByLabel.getOrInsert(result.Label(), []bench.Result{result})
			for _, c := range bench.Compare(*first, &result, changeThreshold) {
				name := map[string]string{"msgs_per_sec": "rate", "p50_ns": "p50", "p99_ns": "p99"}[c.Figure]
				label := fmt.Sprintf("%s %s%s", result.Test, formatSize(result.Size), result.Variant())
				row := allRows.getOrInsert([2]string{c.Label, c.Figure}, comparisonRow{label, name, make([]comparisonCell, len(r.runs))})
				row.Cells[i] = newComparisonCell(c, name == "rate")
			}
		}
	}
	for _, row := range allRows.values {
		if row.scaleBars() > 1 {
			rows = append(rows, row)
		}
	}
	return rows
}

func newComparisonCell(c bench.Change, isRate bool) comparisonCell {
	cell := comparisonCell{Value: formatNanos(c.New), value: c.New}
	if isRate {
		cell.Value = formatRate(c.New)
	}
	switch ratio := c.New / c.Old; {
	case ratio >= 3:
		cell.Change = formatScaled(ratio, 1, "") + "×"
	case ratio != 1:
		cell.Change = fmt.Sprintf("%+.0f%%", 100*(ratio-1))
	}
	if math.Abs(c.Worse) > changeThreshold {
		cell.Class = map[bool]string{true: "worse", false: "better"}[c.Regressed]
	}
	return cell
}

// scaleBars sets Bar in each cell that has a value, and returns the number of those cells.
func (row *comparisonRow) scaleBars() (barCount int) {
	largest := 1e-9
	for _, c := range row.Cells {
		largest = max(largest, c.value)
	}
	for i := range row.Cells {
		if c := &row.Cells[i]; c.Value != "" {
			c.Bar = math.Round(100 * c.value / largest)
			barCount++
		}
	}
	return barCount
}
