"""The automatic detector of anomalies: how far each view of a bag lies from its neighbours."""
