package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
)

// flagCompletions maps a flag name to the shell completion of its value, in every command.
var flagCompletions = map[string]cobra.CompletionFunc{
	"ib-dev":     completeFrom(engine.Devices),
	"format":     completeFrom(soft.Formats),
	"api":        completeFrom(func() []bench.API { return []bench.API{bench.Actor, bench.Direct} }),
	"connection": completeFrom(func() []hw.QPType { return []hw.QPType{hw.RC, hw.UC, hw.UD} }),
}

func registerFlagCompletions(cmd *cobra.Command) {
	for name, complete := range flagCompletions {
		_ = cmd.RegisterFlagCompletionFunc(name, complete) // It fails if cmd has no such flag.
	}
}

// completeTest completes the arguments "TEST [HOST]".
func completeTest(cmd *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return cobra.NoFileCompletions(cmd, args, prefix)
	}
	return completeFrom(bench.Tests)(cmd, args, prefix)
}

func completeFrom[T any](values func() []T) cobra.CompletionFunc {
	return func(*cobra.Command, []string, string) (completions []cobra.Completion, _ cobra.ShellCompDirective) {
		for _, v := range values() {
			completions = append(completions, fmt.Sprint(v))
		}
		return completions, cobra.ShellCompDirectiveNoFileComp
	}
}
