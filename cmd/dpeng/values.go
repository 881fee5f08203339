package main

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/dpeng/dpeng/hw"
)

// A parsedValue is a pflag.Value that stores the result of parse in target. String
// returns no default: the usage text describes it, because most depend on the test.
type parsedValue[T any] struct {
	target   *T
	typeName string
	parse    func(string) (T, error)
}

func newValue[T any](target *T, name string, parse func(string) (T, error)) pflag.Value {
	return parsedValue[T]{target, name, parse}
}

func (v parsedValue[T]) String() string { return "" }

func (v parsedValue[T]) Type() string { return v.typeName }

func (v parsedValue[T]) Set(text string) (err error) {
	*v.target, err = v.parse(text)
	return err
}

func parseCount[T ~int | ~int64](text string) (T, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 1 {
		return 0, errors.New("expected an integer, 1 or more")
	}
	return T(n), nil
}

var sizeSyntax = regexp.MustCompile(`^(\d+)(?:([kmg])(?:i?b)?|b)?$`)

// parseSize reads 4096, 4k or 4KiB. As in perftest, every prefix is binary.
func parseSize[T ~int](text string) (T, error) {
	parts := sizeSyntax.FindStringSubmatch(strings.ToLower(text))
	if parts == nil {
		return 0, errors.New("expected a size such as 4096, 4k or 4KiB")
	}
	shift := map[string]int{"k": 10, "m": 20, "g": 30}[parts[2]]
	n, err := strconv.Atoi(parts[1])
	switch {
	case err != nil || n > math.MaxInt>>shift:
		return 0, fmt.Errorf("expected at most %d bytes", math.MaxInt)
	case n == 0:
		return 0, errors.New("expected 1 byte or more")
	}
	return T(n << shift), nil
}

// parseInline is like parseSize, but returns -1 (no inline data) for "0".
func parseInline(text string) (int, error) {
	if text == "0" {
		return -1, nil
	}
	return parseSize[int](text)
}

// parseDuration reads a number of seconds, or a duration with its unit, including d for days.
func parseDuration(text string) (time.Duration, error) {
	if strings.Trim(text, "0123456789.") == "" {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	if days, ok := strings.CutSuffix(text, "d"); ok && strings.Trim(days, "0123456789.") == "" {
		d, err = time.ParseDuration(days + "h")
		d = 24 * min(d, math.MaxInt64/24)
	}
	if err != nil || d <= 0 {
		return 0, errors.New("expected a positive duration, such as 10, 500ms, 8h or 7d")
	}
	return d, nil
}

var rateSyntax = regexp.MustCompile(`^(\d+(?:\.\d+)?(?:e\d+)?)([kKMG]?)(?:/s)?$`)

// parseRate reads 50000, 50k, 1.5M or 2e6. Unlike in parseSize, the prefixes are decimal.
func parseRate(text string) (int64, error) {
	if parts := rateSyntax.FindStringSubmatch(text); parts != nil {
		n, err := strconv.ParseFloat(parts[1], 64)
		n *= map[string]float64{"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}[parts[2]]
		if err == nil && n >= 1 && n < math.MaxInt64 {
			return int64(math.Round(n)), nil
		}
	}
	return 0, errors.New("expected 1 or more requests per second, such as 50000, 50k or 1.5M")
}

// parsePercent reads 5% or 5 as 0.05.
func parsePercent(text string) (float64, error) {
	n, err := strconv.ParseFloat(strings.TrimSuffix(text, "%"), 64)
	if err != nil || !(n >= 0) || math.IsInf(n, 0) {
		return 0, errors.New("expected a percentage, such as 5%")
	}
	return n / 100, nil
}

// parseLatency reads a duration, which must have a unit.
func parseLatency(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err != nil || d <= 0 {
		return 0, errors.New("expected a positive duration with its unit, such as 20us or 1.5ms")
	}
	return d, nil
}

func parseConnection(text string) (hw.QPType, error) {
	for _, t := range []hw.QPType{hw.RC, hw.UC, hw.UD} {
		if strings.EqualFold(text, t.String()) {
			return t, nil
		}
	}
	return 0, errors.New("expected RC, UC or UD")
}

// parseCPUs reads A,B, or A for both the client and the server.
func parseCPUs(text string) ([]int, error) {
	var cpus []int
	for _, field := range strings.SplitN(text, ",", 2) {
		n, err := strconv.ParseUint(field, 10, 16)
		if err != nil {
			return nil, fmt.Errorf("expected two CPU numbers, such as 0,1: %q is not one", field)
		}
		cpus = append(cpus, int(n))
	}
	return cpus, nil
}
