package bench

// maxRoundParts keeps a round's offers well within what a host takes at once.
const maxRoundParts = 4096

// A round is as much as the arenas hold at once. It is filled, then moved and timed, then verified.
// Its tracks run side by side, and each moves its parts one after another.
type round [][]part

// A part is one pull: a request, or a stretch of one that is too large for a track.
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

// schedule assigns requests to rounds. In a round, each track holds up to trackParts parts, in
// trackUnits units of unit tokens.
func schedule(requests []Request, tracks, trackParts, trackUnits, unit int) (rounds []round) {
	rest := make([]*part, tracks) // what each track has left of its request
	next := 0
	for {
		r, free, parts := make(round, tracks), make([]int, tracks), 0
		for track := range free {
			free[track] = trackUnits
		}
		// Lanes take turns, so that a few requests do not all end up in the first.
		for placed := true; placed && parts+tracks <= maxRoundParts; {
			placed = false
			for track := range tracks {
				if len(r[track]) == trackParts {
					continue
				}
				if rest[track] == nil && next < len(requests) && free[track] > 0 {
					rest[track] = &part{Request: requests[next], index: next}
					next++
				}
				if rest[track] == nil {
					continue
				}
				p := *rest[track]
				p.Tokens = min(p.Tokens, (p.Skip/unit+trackUnits)*unit)
				if p.entries(unit) > free[track] {
					continue
				}
				p.last = p.Tokens == rest[track].Tokens
				r[track] = append(r[track], p)
				free[track] -= p.entries(unit)
				parts, placed = parts+1, true
				if rest[track].Skip = p.Tokens; p.last {
					rest[track] = nil
				}
			}
		}
		if parts == 0 {
			return rounds
		}
		rounds = append(rounds, r)
	}
}
