package hw

import "iter"

// Drops yields the packets dropped for each cause, named as in metrics and results.
func (c Counters) Drops() iter.Seq2[string, uint64] {
	return func(yield func(string, uint64) bool) {
		_ = yield("send_failed", c.SendFailed) && yield("bad_icrc", c.BadICRC) && yield("malformed", c.Malformed) &&
			yield("no_qp", c.NoQP) && yield("wrong_source", c.WrongSource) && yield("bad_pkey", c.BadPKey) &&
			yield("bad_qkey", c.BadQKey) && yield("no_receive", c.NoReceive)
	}
}
