apiVersion: v2
name: slotmesh
description: Replicas of a slotmesh node, which runs MCP servers and shares them with partners
type: application
version: 0.1.0
appVersion: "0.1.0"
