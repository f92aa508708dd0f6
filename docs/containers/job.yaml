# SPDX-License-Identifier: MIT
# Two ranks in two pods of one node, which share only /dev/berth and a key.
apiVersion: batch/v1
kind: Job
metadata:
  name: allreduce
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A rank cannot rejoin a job that has begun.
  backoffLimit: 0
  template:
    metadata:
      labels: &labels
        app.kubernetes.io/name: allreduce
    spec:
      restartPolicy: Never
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: *labels
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        # The id of the group berth on the nodes.
        supplementalGroups: [900]
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: rank
          # Yours, with the packages libberth0 and berth.
          image: berth-example:0.1
          command: [berth, bench, allreduce]
          env:
            - {name: BERTH_MODULE, value: require}
            - {name: BERTH_JOB, value: allreduce}
            - {name: BERTH_RANKS, value: "2"}
            - name: BERTH_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: BERTH_JOB_KEY_FILE, value: /run/secrets/berth/key}
          resources:
            limits: {berth/device: 1, cpu: 1, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /run/secrets/berth, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: berth-key}
