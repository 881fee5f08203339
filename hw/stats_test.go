package hw_test

import (
	"reflect"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestStatusNamesMatchTheirTexts(t *testing.T) {
	for s := hw.Success; s <= hw.GeneralError; s++ {
		stem, _, _ := strings.Cut(strings.ReplaceAll(s.Name(), "_", " "), "y exceeded")
		assert.Equal(t, s.Name(), strings.Contains(strings.ToLower(s.Error()), stem), true)
	}
}

func TestDropNamesMatchCounterFields(t *testing.T) {
	var c hw.Counters
	fields := reflect.ValueOf(&c).Elem()
	for i := range fields.NumField() {
		fields.Field(i).SetUint(uint64(i))
	}
	last := 0
	for name, n := range c.Drops() {
		last = int(n)
		assert.Equal(t, "field", strings.ToLower(fields.Type().Field(last).Name), strings.ReplaceAll(name, "_", ""))
	}
	assert.Equal(t, "the last field", last, fields.NumField()-1)
}
