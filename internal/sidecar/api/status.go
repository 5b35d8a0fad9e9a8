package api

// A Ticket lets one request read an offer.
type Ticket struct {
	Address     string `json:"address"`
	Key         string `json:"key"`
	Incarnation string `json:"incarnation,omitempty"`
}

// Status is the answer to GET /v1/status.
type Status struct {
	Name        string `json:"name"`
	Incarnation string `json:"incarnation"`
	Address     string `json:"address"`
	ArenaBytes  int    `json:"arena_bytes"`
	Draining    bool   `json:"draining"`
	Transports  []struct {
		Name     string `json:"name"`
		State    string `json:"state"`
		PID      int    `json:"pid"`
		Restarts int    `json:"restarts"`
		Detail   string `json:"detail"`
	} `json:"transports"`
	Peers []struct {
		Address   string `json:"address"`
		Transport string `json:"transport"`
	} `json:"peers"`
	Live struct {
		Offers int `json:"offers"`
		Holds  int `json:"holds"`
		Pulls  int `json:"pulls"`
	} `json:"live"`
}
