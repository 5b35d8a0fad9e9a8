package bench

// maxRoundParts keeps a round's offers well within what a host takes at once.
const maxRoundParts = 4096

// A round is as much as the arenas hold at once. It is filled, then moved and timed, then verified.
// Its lanes run side by side, and each moves its parts one after another.
type round [][]part

// A part is one pull: a request, or a stretch of one that is too large for a lane.
type part struct {
	Request
	index int  // of the request
	last  bool // it ends the request, and so brings any state
}

// offered returns the tokens that the producer lends for r. An offer cannot be empty, even if the
// consumer has every token already.
func (r Request) offered() Request { return Request{Skip: min(r.Skip, r.Tokens-1), Tokens: r.Tokens} }

// entries returns how many blocks of that size r takes.
func (r Request) entries(blockSize int) int {
	return (r.Tokens-1)/blockSize - r.offered().Skip/blockSize + 1
}

// schedule assigns requests to rounds. In a round, each lane holds up to laneParts parts, in
// laneUnits units of unit tokens.
func schedule(requests []Request, lanes, laneParts, laneUnits, unit int) (rounds []round) {
	rest := make([]*part, lanes) // what each lane has left of its request
	next := 0
	for {
		r, free, parts := make(round, lanes), make([]int, lanes), 0
		for lane := range free {
			free[lane] = laneUnits
		}
		// Lanes take turns, so that a few requests do not all end up in the first.
		for placed := true; placed && parts+lanes <= maxRoundParts; {
			placed = false
			for lane := range lanes {
				if len(r[lane]) == laneParts {
					continue
				}
				if rest[lane] == nil && next < len(requests) && free[lane] > 0 {
					rest[lane] = &part{Request: requests[next], index: next}
					next++
				}
				if rest[lane] == nil {
					continue
				}
				p := *rest[lane]
				p.Tokens = min(p.Tokens, (p.Skip/unit+laneUnits)*unit)
				if p.entries(unit) > free[lane] {
					continue
				}
				p.last = p.Tokens == rest[lane].Tokens
				r[lane] = append(r[lane], p)
				free[lane] -= p.entries(unit)
				parts, placed = parts+1, true
				if rest[lane].Skip = p.Tokens; p.last {
					rest[lane] = nil
				}
			}
		}
		if parts == 0 {
			return rounds
		}
		rounds = append(rounds, r)
	}
}
