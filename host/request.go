package host

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"math"
	"regexp"
	"time"
	"unicode/utf8"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/producer"
)

// A call that is refused returns one of these, wrapped. It has no event and changes nothing.
var (
	// ErrInvalid means that the request is malformed or over a limit.
	ErrInvalid = core.ErrInvalid
	// ErrConflict means that the id or key is live, or that another request has one of the blocks.
	// See also [Host.Attach].
	ErrConflict = core.ErrConflict
	// ErrBusy means that 65,536 ids are live, that too many peers are in use, or that live requests
	// and unacknowledged events list 16 million blocks more than the cache has.
	ErrBusy = core.ErrBusy
	// ErrShutdown means that the host is draining or closed.
	ErrShutdown = core.ErrShutdown
)

const (
	maxID          = 512
	maxIncarnation = 128
	maxTimeout     = 30 * 24 * time.Hour
)

var keyFormat = regexp.MustCompile(`^[0-9a-fA-F]+$`)

// A Ticket lets one request read an offer. It names no blocks, so it may travel through routers.
type Ticket struct {
	Address string `json:"address"`
	Key     string `json:"key"`
	// Incarnation is empty in a ticket that was written ahead of its offer. The consumer then
	// waits for the offer to appear: see Hold.OfferWait.
	Incarnation string `json:"incarnation,omitempty"`
}

// An Extent is a request's tokens in one group of the cache. Its fields are those of the [Offer] or
// [Pull] that has it. A pull's may have a FirstBlock too, unless it takes AllTokens.
type Extent struct {
	Blocks             []int
	Tokens, SkipTokens int
	FirstBlock         int
}

// An Offer lends a request's blocks to a consumer, until the offer's event.
type Offer struct {
	// ID is the engine's name for the request, of at most 512 bytes. It may be used again once
	// its event has been acknowledged.
	ID string
	// Blocks is the block table from token 0. An entry that holds none of the offered tokens may be -1.
	Blocks []int
	// The tokens from SkipTokens up to Tokens are offered.
	Tokens, SkipTokens int
	// FirstBlock is the entry of the table with which Blocks begins. The earlier ones must hold none of the
	// tokens or, in [Host.Extend], be offered already.
	FirstBlock int
	// Groups, by name, takes the place of those four fields. Some group must have a token, unless it is empty
	// and not nil: such an offer lends nothing, and only waits for its consumers.
	Groups map[string]Extent
	// Key is for an engine that must write the ticket before it offers: 32 to 256 random hex
	// digits. If it is empty the host picks one.
	Key string
	// Open means that the offer will grow, through [Host.Extend]. It may start with no token. Pulls
	// read tokens as they are added, and end ok only once it is complete.
	Open bool
	// PartOf is the ID of another offer. While that one is live, this one's lease does not run out. So a
	// consumer need hold only one of the offers that a request is cut into. Once it does, no other host
	// can take its share of the rest. A host that is draining still takes such an offer.
	PartOf string
	// Note is passed to the consumers' engines, in their pulls' events. It has at most 4,096 bytes of UTF-8.
	Note string
}

// A Hold keeps a producer's leases alive while a request waits for blocks. A Pull with the same
// ID continues it, and the two have one event.
type Hold struct {
	ID string
	// Tickets has one from each rank of each of the producer's stages, in any order.
	Tickets []Ticket
	// Timeout defaults to Timeouts.Hold.
	Timeout time.Duration
	// OfferWait is how long a ticket without an incarnation waits for its offer, within Timeout. It
	// defaults to Timeouts.Stall.
	OfferWait time.Duration
	// Note is passed to the producers' engines, in their offers' events, as an Offer's is the other way.
	Note string
	// PartOf is the ID of another request. While that one is live, a host that is draining still takes this.
	PartOf string
}

// AllTokens, as the Tokens of a pull, makes it go up to the offer's last token. The pull then reserves
// every block from SkipTokens on. It is the zero value, like leaving tokens out in the HTTP API.
const AllTokens = 0

// noTokens is Exactly(0).
const noTokens = math.MinInt

// Exactly returns the Tokens of a pull that ends after n tokens. Unlike a bare 0, which is [AllTokens],
// Exactly(0) pulls none, as "tokens": 0 does in the HTTP API.
func Exactly(n int) int {
	if n == 0 {
		return noTokens
	}
	return max(n, noTokens+1) // a negative count stays one, and is refused
}

// A Pull copies offered tokens into this host's blocks, which the engine must leave alone until
// the pull's event.
type Pull struct {
	ID string
	// Tickets has one from each rank of each of the producer's stages, in any order.
	Tickets []Ticket
	// Blocks is the block table from token 0. An entry that gets no token may be -1.
	Blocks []int
	// Tokens is where the pull ends: [Exactly](n), or [AllTokens]. Do not assign a computed count
	// without Exactly, because the zero value is AllTokens.
	Tokens int
	// SkipTokens is where it begins. A pull with nothing to write ends ok and frees the producer.
	SkipTokens int
	// Groups, by name, takes the place of those three fields unless it is nil. Only the groups that
	// it names are pulled.
	Groups map[string]Extent
	// Timeout defaults to Timeouts.Pull. If OfferWait is set, that default runs only once the offers are
	// complete, or OfferWait has passed.
	Timeout time.Duration
	// OfferWait is as in a Hold, whose own it can prolong.
	OfferWait time.Duration
	// Note is as in a Hold. A pull that continues a hold cannot have one.
	Note string
	// PartOf is as in a Hold.
	PartOf string
}

// Offer pins blocks under a lease and returns the ticket to them.
func (h *Host) Offer(o Offer) (Ticket, error) {
	if o.Key == "" {
		o.Key = randomHex()
	}
	extents, err := o.extents()
	if err := cmp.Or(checkID(o.ID), checkKey(o.Key), checkNote(o.Note), err); err != nil {
		return Ticket{}, err
	}
	h.driver.Step(func(l *ledger.Ledger) { err = l.Producer.Offer(h.caller, o.ID, o.Key, extents, o.options()) })
	if err != nil {
		return Ticket{}, err
	}
	return Ticket{Address: h.address, Key: o.Key, Incarnation: h.incarnation}, nil
}

// Extend adds tokens to the open offer with o's ID. o has all that was offered so far, unchanged, and
// perhaps further groups. Unless o is Open too, the offer is then complete. It returns ErrConflict if
// the offer has ended, as when its consumer has given up.
func (h *Host) Extend(o Offer) error {
	extents, err := o.extents()
	if err := cmp.Or(checkID(o.ID), checkNote(o.Note), err); err != nil {
		return err
	}
	h.driver.Step(func(l *ledger.Ledger) { err = l.Producer.Extend(h.caller, o.ID, o.Key, extents, o.options()) })
	return err
}

func (o Offer) options() producer.Options {
	return producer.Options{Open: o.Open, PartOf: o.PartOf, Note: o.Note}
}

func (o Offer) extents() ([]core.Extent, error) {
	if o.Open && o.Groups == nil && len(o.Blocks) == 0 && o.Tokens == 0 && o.SkipTokens == 0 && o.FirstBlock == 0 {
		return nil, nil // an empty open offer names no group, so it suits a cache with groups too
	}
	return extents(Extent{o.Blocks, o.Tokens, o.SkipTokens, o.FirstBlock}, o.Groups)
}

// Hold claims a request's leases and keeps them alive until its Pull.
func (h *Host) Hold(r Hold) error {
	options := consumer.Options{Timeout: r.Timeout, OfferWait: r.OfferWait, Note: r.Note, PartOf: r.PartOf}
	tickets, err := checkRequest(r.ID, r.Tickets, options)
	if err != nil {
		return err
	}
	h.driver.Step(func(l *ledger.Ledger) { err = l.Consumer.Hold(h.caller, r.ID, tickets, options) })
	return err
}

// Watch makes a request that ends ok once the offers of a live hold are all there and complete, and fails
// if the hold does. A pull that follows then waits for no producer's engine. A hold has one watch at a time.
func (h *Host) Watch(id, hold string) (err error) {
	if err := checkID(id); err != nil {
		return err
	}
	h.driver.Step(func(l *ledger.Ledger) { err = l.Consumer.Watch(h.caller, id, hold) })
	return err
}

// Pull starts to copy a request's tokens.
func (h *Host) Pull(r Pull) error {
	options := consumer.Options{Timeout: r.Timeout, OfferWait: r.OfferWait, Note: r.Note, PartOf: r.PartOf}
	tickets, err := checkRequest(r.ID, r.Tickets, options)
	if err != nil {
		return err
	}
	extents, err := extents(Extent{Blocks: r.Blocks, Tokens: r.Tokens, SkipTokens: r.SkipTokens}, r.Groups)
	if err != nil {
		return err
	}
	for i := range extents {
		if e := &extents[i]; e.End == AllTokens {
			e.ToOfferEnd = true
		} else if e.End == noTokens {
			e.End = 0
		}
	}
	h.driver.Step(func(l *ledger.Ledger) { err = l.Consumer.Pull(h.caller, r.ID, tickets, extents, options) })
	return err
}

// extents returns a request's groups or, if it names none, its one unnamed extent.
func extents(plain Extent, groups map[string]Extent) ([]core.Extent, error) {
	if groups == nil {
		return []core.Extent{plain.in("")}, nil
	}
	if len(plain.Blocks) > 0 || plain.Tokens != 0 || plain.SkipTokens != 0 || plain.FirstBlock != 0 {
		return nil, fmt.Errorf("%w: blocks, tokens and skip_tokens cannot stand beside groups: give them in each group", ErrInvalid)
	}
	if _, ok := groups[""]; ok {
		return nil, fmt.Errorf("%w: a group has no name", ErrInvalid)
	}
	all := make([]core.Extent, 0, len(groups))
	for name, e := range groups {
		all = append(all, e.in(name))
	}
	return all, nil
}

func (e Extent) in(group string) core.Extent {
	return core.Extent{Group: group, Blocks: e.Blocks, FirstBlock: e.FirstBlock, Span: layout.Span{Skip: e.SkipTokens, End: e.Tokens}}
}

// Cancel asks for a request to end soon. It does nothing if the id is unknown or has ended.
// Only the request's event gives its blocks back, and that may still say ok.
func (h *Host) Cancel(id string) {
	h.driver.Step(func(l *ledger.Ledger) { l.Book.Cancel(h.caller, id) })
}

// A ProbeError is the failure that a pull from a probed host would have had.
type ProbeError struct {
	Code  Code
	Cause string
}

func (e *ProbeError) Error() string { return string(e.Code) + ": " + e.Cause }

// Probe contacts the host at address as a pull would, and returns the first transport that carries payload
// from it. That payload is no KV. If that host cannot be pulled from, the error is a *ProbeError.
//
// A transport whose plugin has no region for probes (see sdk.Plugin) only has to connect.
func (h *Host) Probe(ctx context.Context, address string) (transport string, err error) {
	if err := checkAddress(address); err != nil {
		return "", err
	}
	ended := make(chan consumer.Outcome, 1)
	h.driver.Step(func(l *ledger.Ledger) { err = l.Consumer.Probe(address, func(o consumer.Outcome) { ended <- o }) })
	if err != nil {
		return "", err
	}
	select {
	case o := <-ended:
		if o.Code != "" {
			return "", &ProbeError{Code(o.Code), o.Cause}
		}
		return o.Transport, nil
	case <-h.driver.Done():
		return "", ErrShutdown
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func checkRequest(id string, tickets []Ticket, options consumer.Options) ([]consumer.Ticket, error) {
	if err := cmp.Or(checkID(id), checkNote(options.Note)); err != nil {
		return nil, err
	}
	if options.Timeout < 0 || options.Timeout > maxTimeout {
		return nil, fmt.Errorf("%w: the timeout is %s, and must be from 0 to %s", ErrInvalid, options.Timeout, maxTimeout)
	}
	if options.OfferWait < 0 || options.OfferWait > maxTimeout {
		return nil, fmt.Errorf("%w: the wait for the offer is %s, and must be from 0 to %s", ErrInvalid, options.OfferWait, maxTimeout)
	}
	if len(tickets) == 0 || len(tickets) > layout.MaxRanks {
		return nil, fmt.Errorf("%w: there are %d tickets, and must be from 1 to %d", ErrInvalid, len(tickets), layout.MaxRanks)
	}
	checked := make([]consumer.Ticket, len(tickets))
	for i, t := range tickets {
		err := cmp.Or(checkAddress(t.Address), checkKey(t.Key))
		if err == nil && (len(t.Incarnation) > maxIncarnation || !hostName.MatchString(t.Incarnation)) {
			err = fmt.Errorf("%w: the incarnation is not one that a host gives", ErrInvalid)
		}
		if err != nil {
			return nil, fmt.Errorf("ticket %d: %w", i, err)
		}
		checked[i] = consumer.Ticket(t)
	}
	return checked, nil
}

func checkID(id string) error {
	if id == "" || len(id) > maxID {
		return fmt.Errorf("%w: the id has %d bytes, and must have from 1 to %d", ErrInvalid, len(id), maxID)
	}
	return nil
}

func checkNote(note string) error {
	if len(note) > core.MaxNote || !utf8.ValidString(note) {
		return fmt.Errorf("%w: a note must be UTF-8, of at most %d bytes", ErrInvalid, core.MaxNote)
	}
	return nil
}

func checkKey(key string) error {
	if len(key) < 32 || len(key) > 256 || !keyFormat.MatchString(key) {
		return fmt.Errorf("%w: a key must be 32 to 256 hex digits", ErrInvalid)
	}
	return nil
}

func checkAddress(address string) error {
	if host, port, err := splitAddress(address); err != nil || host == "" || port == 0 || len(address) > 300 {
		return fmt.Errorf("%w: the address %.300q is not host:port", ErrInvalid, address)
	}
	return nil
}

// randomHex returns 128 random bits.
func randomHex() string {
	var b [16]byte
	rand.Read(b[:])
	return hex.EncodeToString(b[:])
}
