# SPDX-License-Identifier: MIT
# Offers /dev/berth as the resource berth/device, on each node that has loaded the module.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth-device-plugin
  namespace: kube-system
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: berth-device-plugin
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      # GPU nodes are usually tainted.
      tolerations:
        - operator: Exists
      containers:
        - name: plugin
          # Pin it by digest.
          image: squat/generic-device-plugin
          # The device is shared: count only bounds how many containers of a node may have it.
          args:
            - --domain=berth
            - '--device={"name": "device", "groups": [{"count": 256, "paths": [{"path": "/dev/berth", "permissions": "rw"}]}]}'
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 64Mi}
          securityContext:
            privileged: true
          volumeMounts:
            - {name: sockets, mountPath: /var/lib/kubelet/device-plugins}
            - {name: devices, mountPath: /dev}
      volumes:
        - name: sockets
          hostPath: {path: /var/lib/kubelet/device-plugins}
        - name: devices
          hostPath: {path: /dev}
