package bench

import (
	"fmt"
	"io"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/internal/harness/resultfile"
)

// ReadReport decodes and validates the JSON form of a [Report].
func ReadReport(r io.Reader) (*Report, error) {
	report, err := resultfile.Decode[Report](r, "dpeng bench --json", Format, "results")
	if err != nil {
		return nil, err
	}
	for i := range report.Results {
		if err := report.Results[i].validate(); err != nil {
			return nil, fmt.Errorf("result %d: %w", i+1, err)
		}
	}
	return report, nil
}

// validate rejects values that no run can produce.
func (r *Result) validate() error {
	switch {
	case !r.Test.isValid():
		return fmt.Errorf("unknown test %.40q: expected one of %v", r.Test, Tests())
	case r.Size < 1 || r.Size > maxSize:
		return fmt.Errorf("the size is %d, expected 1 to %d", r.Size, maxSize)
	case r.MsgsPerSec <= 0 || r.BytesPerSec < r.MsgsPerSec || r.BytesPerSec > 1e18 || r.MsgsPerSec < 1e-9:
		return fmt.Errorf("the rates are %g messages and %g bytes per second, expected 1e-9 <= messages <= bytes <= 1e18", r.MsgsPerSec, r.BytesPerSec)
	case r.P50 < 0 || r.P99 < r.P50 || r.Max < r.P99 || r.Max == 0:
		return fmt.Errorf("p50, p99 and the maximum are %v, %v and %v, expected ascending values and a positive maximum", r.P50, r.P99, r.Max)
	}
	if _, err := hlog.Decode(r.Histogram); err != nil {
		return fmt.Errorf("damaged histogram: %w", err)
	}
	return nil
}
