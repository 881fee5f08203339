package main

import (
	"os"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func Example() {
	main()
	// Output: hello, RDMA
}

func TestREADMEShowsThisProgram(t *testing.T) {
	program := string(assert.Must(os.ReadFile("main.go"))(t))
	_, rest, _ := strings.Cut(string(assert.Must(os.ReadFile("../../README.md"))(t)), "```go\n")
	shown, _, _ := strings.Cut(rest, "```")
	assert.Equal(t, "the README's first program", shown, program)
	if lines := strings.Count(program, "\n"); lines > 25 {
		t.Errorf("it has %d lines, expected at most 25", lines)
	}
}
