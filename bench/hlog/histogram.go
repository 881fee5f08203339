// Package hlog records latencies in HDR histograms, and writes and reads
// HdrHistogram interval logs of version 1.3. Values are in nanoseconds.
//
// [Record] adds samples to a histogram, [Writer.Append] encodes the histogram as one
// line of a log, and [Read] decodes each line into an [Interval].
//
// The histograms and their encoding come from hdrhistogram-go. The log format is
// implemented here, because that library's writer truncates the start time to whole
// seconds and its reader silently skips corrupt lines.
package hlog

import (
	"fmt"
	"math"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// maxSample is the largest recordable value: 146 years.
const maxSample = 1 << 62

const significantDigits = 3

// A Histogram is a dense or a packed histogram of hdrhistogram-go.
type Histogram interface {
	TotalCount() int64
	Max() int64
	ValueAtPercentile(float64) int64
	EncodeV2() ([]byte, error)
}

// NewHistogram returns a histogram that records any duration with three significant
// digits. It occupies 432 KiB, and recording into it does not allocate.
func NewHistogram() *hdrhistogram.Histogram { return hdrhistogram.New(1, maxSample, significantDigits) }

// NewPacked returns a histogram with the range of [NewHistogram] that is meant for
// storage rather than recording: it uses memory only for the values that occur.
func NewPacked() *hdrhistogram.PackedHistogram {
	return hdrhistogram.NewPacked(1, maxSample, significantDigits)
}

// Pack returns a packed copy of h.
func Pack(h *hdrhistogram.Histogram) *hdrhistogram.PackedHistogram {
	packed := NewPacked()
	packed.MergeFrom(h)
	return packed
}

// Record adds n samples of one value to a histogram from [NewHistogram].
func Record(h *hdrhistogram.Histogram, sample time.Duration, n int64) {
	_ = h.RecordValues(min(max(int64(sample), 0), maxSample), n) // The value is clamped, so only an invalid n fails.
}

// Percentile returns the smallest value that p percent of the samples do not exceed.
// It rounds the rank up, as the Java reference implementation does.
// ValueAtPercentile rounds it to the nearest integer, which can omit an outlier.
func Percentile(h Histogram, p float64) time.Duration {
	total := float64(h.TotalCount())
	if total == 0 {
		return 0
	}
	rank := max(1, math.Ceil(math.Nextafter(p, 0)*total/100))
	return time.Duration(h.ValueAtPercentile(100 * rank / total))
}

// Decode decodes a compressed, base64-encoded histogram.
func Decode(text string) (*hdrhistogram.PackedHistogram, error) {
	h, err := hdrhistogram.DecodePacked([]byte(text))
	switch {
	case err != nil:
		return nil, err
	case h.Max() < 0 || h.Max() > maxSample+maxSample>>9 || h.TotalCount() > maxSample:
		return nil, fmt.Errorf("maximum is %d and sample count is %d, expected 0 to 2^62 for each", h.Max(), h.TotalCount())
	}
	return h, nil
}
