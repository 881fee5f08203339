package report

import (
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// formatScaled formats v with three significant digits in the largest of units that it
// reaches. Each unit is step times the previous one.
func formatScaled(v, step float64, units ...string) string {
	for len(units) > 1 && math.Abs(v) >= step*0.9995 {
		v, units = v/step, units[1:]
	}
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.3g", v), 64)
	if math.Abs(v) >= 1000 {
		rounded = math.Round(v)
	}
	return strings.TrimSpace(strconv.FormatFloat(rounded, 'f', -1, 64) + " " + units[0])
}

func formatNanos(ns float64) string { return formatScaled(ns, 1000, "ns", "µs", "ms", "s") }

func formatTime(d time.Duration) string { return formatNanos(float64(d)) }

func formatBytes(n float64) string {
	return formatScaled(n, 1024, "B", "KiB", "MiB", "GiB", "TiB", "PiB")
}

func formatSize(n int) string { return formatBytes(float64(n)) }

// formatTotal is formatBytes for an integer of any type.
func formatTotal(n any) string {
	total, _ := strconv.ParseFloat(fmt.Sprint(n), 64)
	return formatBytes(total)
}

func formatRate(perSecond float64) string {
	return formatScaled(perSecond, 1000, "/s", "k/s", "M/s", "G/s")
}

func formatBandwidth(perSecond float64) string {
	return formatScaled(perSecond, 1000, "B/s", "kB/s", "MB/s", "GB/s", "TB/s")
}

// formatCount groups the digits of an integer.
func formatCount(n any) string {
	text := fmt.Sprint(n)
	for i := len(text) - 3; i > 0 && text[i-1] != '-'; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

// trimCommonDirectory removes the leading directories that all names share.
func trimCommonDirectory(names []string) []string {
	short := slices.Clone(names)
	for len(short) > 0 {
		directory, _, hasDirectory := strings.Cut(short[0], string(filepath.Separator))
		directory += string(filepath.Separator)
		if !hasDirectory || slices.ContainsFunc(short, func(name string) bool { return !strings.HasPrefix(name, directory) }) {
			break
		}
		for i := range short {
			short[i] = short[i][len(directory):]
		}
	}
	return short
}

// An orderedMap is a map that keeps its values in insertion order.
type orderedMap[K comparable, V any] struct {
	values []*V
	byKey  map[K]*V
}

// getOrInsert returns the value of key, after inserting initial if key is absent.
func (m *orderedMap[K, V]) getOrInsert(key K, initial V) *V {
	if m.byKey[key] == nil {
		if m.byKey == nil {
			m.byKey = map[K]*V{}
		}
		m.byKey[key] = &initial
		m.values = append(m.values, &initial)
	}
	return m.byKey[key]
}
