package main

import (
	"reflect"
	"strconv"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
)

func checkParser[T any](t *testing.T, parse func(string) (T, error), valid map[string]T, invalid ...string) {
	t.Helper()
	for text, expected := range valid {
		if actual, err := parse(text); err != nil || !reflect.DeepEqual(actual, expected) {
			t.Errorf("%q: parsed %v with error %v, expected %v", text, actual, err, expected)
		}
	}
	for _, text := range append(invalid, "", "-1", "x") {
		if actual, err := parse(text); err == nil {
			t.Errorf("%q: parsed %v, expected an error", text, actual)
		}
	}
}

func TestFlagValueParsers(t *testing.T) {
	checkParser(t, parseSize[int], map[string]int{"4096": 4096, "4k": 4096, "4KiB": 4096, "64B": 64, "8M": 8 << 20, "1gb": 1 << 30},
		"0", "k", "4ki", "1.5k", "4kk", "9999999999999g")
	checkParser(t, parseInline, map[string]int{"0": -1, "1k": 1024})
	checkParser(t, parseCount[int64], map[string]int64{"1": 1, "5000000000": 5e9}, "0", "1k")
	checkParser(t, parseDuration, map[string]time.Duration{"10": 10 * time.Second, "10s": 10 * time.Second, "0.5": time.Second / 2, "2m": 2 * time.Minute, "1.5d": 36 * time.Hour},
		"d", "1h1d", "0", "-1s", "1e99", "99999999999")
	checkParser(t, parseConnection, map[string]hw.QPType{"RC": hw.RC, "uc": hw.UC, "UD": hw.UD}, "XRC")
	checkParser(t, parseCPUs, map[string][]int{"0,1": {0, 1}, "3": {3}}, "0,", "0,1,2")
}

// FuzzValues checks that every accepted value is in range and round-trips.
func FuzzValues(f *testing.F) {
	for _, seed := range []string{"0", "4KiB", "8589934592g", "1.5", "1h2m", "0,1", "ud"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := parseSize[int](text); err == nil {
			checkParser(t, parseSize[int], map[string]int{strconv.Itoa(size): size})
		}
		if size, err := parseInline(text); err == nil && size == 0 {
			t.Error("inline size is 0, which selects the default")
		}
		if n, err := parseCount[int](text); err == nil {
			checkParser(t, parseCount[int], map[string]int{strconv.Itoa(n): n})
		}
		if d, err := parseDuration(text); err == nil {
			checkParser(t, parseDuration, map[string]time.Duration{d.String(): d})
		}
		if c, err := parseConnection(text); err == nil && c > hw.UD {
			t.Errorf("connection %v", c)
		}
		if cpus, err := parseCPUs(text); err == nil && (len(cpus) == 0 || len(cpus) > 2 || cpus[0] < 0) {
			t.Errorf("CPUs %v", cpus)
		}
	})
}

func TestParseRateAndParsePercent(t *testing.T) {
	for text, expected := range map[string]int64{
		"1": 1, "50k": 50e3, "50K/s": 50e3, "1.1M": 1.1e6, "2e6": 2e6,
		"0": 0, "0.5": 0, "1m": 0, "1,000": 0, "1e99": 0, "-1": 0,
	} {
		if actual, err := parseRate(text); actual != expected || (err != nil) != (expected == 0) {
			t.Errorf("rate %q: parsed %d with error %v, expected %d", text, actual, err, expected)
		}
	}
	for text, expected := range map[string]float64{"5%": 0.05, "5": 0.05, "0.5%": 0.005, "-1": 0, "NaN": 0, "Inf": 0, "%": 0} {
		if actual, err := parsePercent(text); actual != expected || (err != nil) != (expected == 0) {
			t.Errorf("percentage %q: parsed %g with error %v, expected %g", text, actual, err, expected)
		}
	}
}
