package sidecar

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// statuses gives the HTTP status of each refusal's code.
var statuses = map[string]int{
	api.Invalid:   http.StatusBadRequest,
	api.Conflict:  http.StatusConflict,
	api.Restarted: http.StatusConflict,
	api.TooLarge:  http.StatusRequestEntityTooLarge,
	api.Busy:      http.StatusTooManyRequests,
	api.Internal:  http.StatusInternalServerError,
	api.Shutdown:  http.StatusServiceUnavailable,
}

func invalidf(format string, args ...any) error {
	return &api.Error{Code: api.Invalid, Message: fmt.Sprintf(format, args...)}
}

func refusalOf(err error) *api.Error {
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		return refusal
	}
	refusal := &api.Error{Code: api.Internal, Message: err.Error()}
	switch {
	case errors.Is(err, host.ErrInvalid):
		refusal.Code = api.Invalid
	case errors.Is(err, host.ErrConflict):
		refusal.Code = api.Conflict
	case errors.Is(err, host.ErrBusy):
		refusal.Code = api.Busy
	case errors.Is(err, host.ErrShutdown):
		refusal.Code = api.Shutdown
	}
	return refusal
}

// refuse answers at once, then discards the rest of the body for as long as the read timeout
// allows. Many clients read no answer until they have sent it all, and would see a broken pipe.
func refuse(w http.ResponseWriter, r *http.Request, status int, refusal *api.Error) {
	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex() // HTTP/1 has it
	reply(w, status, api.Refusal{Error: refusal})
	_ = control.Flush() // if the client has gone, the read fails too
	if _, err := io.Copy(io.Discard, r.Body); err != nil {
		panic(http.ErrAbortHandler) // this is how a handler closes its connection
	}
}

// reply ignores a client that has gone: it can ask again for whatever it missed.
func reply(w http.ResponseWriter, status int, answer any) {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(messageTimeout))
	if answer == nil {
		w.WriteHeader(status)
		return
	}
	body, err := json.Marshal(answer)
	if err != nil {
		reply(w, http.StatusInternalServerError, api.Refusal{Error: refusalOf(err)})
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(body)+1))
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n'))
}
