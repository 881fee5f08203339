package engine_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// An actor runs a chain of atomics: it posts each one on the completion of the previous one.
func Example() {
	e := must(engine.Open(engine.Config{}))
	defer func() { fmt.Println("closed:", e.Close(context.Background())) }()

	counter, old := must(e.Alloc(8, hw.FullAccess)), must(e.Alloc(8, hw.LocalWrite))
	completions := must(e.NewCQ(0))
	client := must(e.NewQP(engine.QPConfig{SendCQ: completions}))
	server := must(e.NewQP(engine.QPConfig{SendCQ: completions}))

	add := []hw.SendWR{{Op: hw.OpFetchAdd, Operand: 10, Remote: counter.Remote(), SGL: []hw.SGE{old.SGE(0, 8)}}}
	done := make(chan error, 1)
	handler := must(e.Spawn(func(ctx actor.Context) {
		batch, ok := ctx.Message().(*cq.Batch)
		if !ok {
			return
		}
		for c := range batch.All() {
			previous := binary.NativeEndian.Uint64(old.Bytes())
			fmt.Println(c.Op, "found", previous)
			if c.Err() != nil || previous == 20 {
				done <- c.Err()
			} else {
				must(client.PostSend(add))
			}
		}
	}))
	err := errors.Join(completions.Subscribe(handler), client.Connect(server.Endpoint()), server.Connect(client.Endpoint()))
	if err != nil {
		panic(err)
	}

	must(client.PostSend(add))
	fmt.Println("error:", <-done)
	// Output:
	// fetch-add found 0
	// fetch-add found 10
	// fetch-add found 20
	// error: <nil>
	// closed: <nil>
}

// must replaces an application's error handling.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
