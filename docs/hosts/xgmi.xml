<!-- SPDX-License-Identifier: MIT -->
<!-- A made-up host: eight GPUs in four XGMI-linked pairs that form a ring, and a NIC for each pair. -->
<system version="2">
  <cpu numaid="0" affinity="00000000,ffffffff,00000000,ffffffff" arch="x86_64" vendor="AuthenticAMD" familyid="175" modelid="1">
    <pci busid="0000:20:00.0" class="0x060400" vendor="0x11f8" device="0x4000" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:22:00.0" class="0x038000" vendor="0x1002" device="0x740c" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="0" sm="90" gcn="910" arch="38911" rank="0" gdr="1">
          <xgmi target="0000:23:00.0" count="4" tclass="0x038000"/>
          <xgmi target="0000:53:00.0" count="1" tclass="0x038000"/>
          <xgmi target="0000:b3:00.0" count="1" tclass="0x038000"/>
        </gpu>
      </pci>
      <pci busid="0000:23:00.0" class="0x038000" vendor="0x1002" device="0x740c" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="1" sm="90" gcn="910" arch="38911" rank="1" gdr="1">
          <xgmi target="0000:22:00.0" count="4" tclass="0x038000"/>
          <xgmi target="0000:52:00.0" count="2" tclass="0x038000"/>
          <xgmi target="0000:b2:00.0" count="1" tclass="0x038000"/>
        </gpu>
      </pci>
      <pci busid="0000:24:00.0" class="0x020700" vendor="0x15b3" device="0x101b" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_0" dev="0" speed="200000" port="1" guid="0xbe00" gdr="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:50:00.0" class="0x060400" vendor="0x11f8" device="0x4000" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:52:00.0" class="0x038000" vendor="0x1002" device="0x740c" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="2" sm="90" gcn="910" arch="38911" rank="2" gdr="1">
          <xgmi target="0000:23:00.0" count="2" tclass="0x038000"/>
          <xgmi target="0000:53:00.0" count="4" tclass="0x038000"/>
          <xgmi target="0000:83:00.0" count="1" tclass="0x038000"/>
        </gpu>
      </pci>
      <pci busid="0000:53:00.0" class="0x038000" vendor="0x1002" device="0x740c" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="3" sm="90" gcn="910" arch="38911" rank="3" gdr="1">
          <xgmi target="0000:22:00.0" count="1" tclass="0x038000"/>
          <xgmi target="0000:52:00.0" count="4" tclass="0x038000"/>
          <xgmi target="0000:82:00.0" count="1" tclass="0x038000"/>
        </gpu>
      </pci>
      <pci busid="0000:54:00.0" class="0x020700" vendor="0x15b3" device="0x101b" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_1" dev="1" speed="200000" port="1" guid="0xbe01" gdr="1"/>
        </nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="ffffffff,00000000,ffffffff,00000000" arch="x86_64" vendor="AuthenticAMD" familyid="175" modelid="1">
    <pci busid="0000:80:00.0" class="0x060400" vendor="0x11f8" device="0x4000" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:82:00.0" class="0x038000" vendor="0x1002" device="0x740c" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="4" sm="90" gcn="910" arch="38911" rank="4" gdr="1">
          <xgmi target="0000:53:00.0" count="1" tclass="0x038000"/>
          <xgmi target="0000:83:00.0" count="4" tclass="0x038000"/>
          <xgmi target="0000:b3:00.0" count="1" tclass="0x038000"/>
        </gpu>
      </pci>
      <pci busid="0000:83:00.0" class="0x038000" vendor="0x1002" device="0x740c" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="5" sm="90" gcn="910" arch="38911" rank="5" gdr="1">
          <xgmi target="0000:52:00.0" count="1" tclass="0x038000"/>
          <xgmi target="0000:82:00.0" count="4" tclass="0x038000"/>
          <xgmi target="0000:b2:00.0" count="2" tclass="0x038000"/>
        </gpu>
      </pci>
      <pci busid="0000:84:00.0" class="0x020700" vendor="0x15b3" device="0x101b" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_2" dev="2" speed="200000" port="1" guid="0xbe02" gdr="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:b0:00.0" class="0x060400" vendor="0x11f8" device="0x4000" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:b2:00.0" class="0x038000" vendor="0x1002" device="0x740c" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="6" sm="90" gcn="910" arch="38911" rank="6" gdr="1">
          <xgmi target="0000:23:00.0" count="1" tclass="0x038000"/>
          <xgmi target="0000:83:00.0" count="2" tclass="0x038000"/>
          <xgmi target="0000:b3:00.0" count="4" tclass="0x038000"/>
        </gpu>
      </pci>
      <pci busid="0000:b3:00.0" class="0x038000" vendor="0x1002" device="0x740c" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="7" sm="90" gcn="910" arch="38911" rank="7" gdr="1">
          <xgmi target="0000:22:00.0" count="1" tclass="0x038000"/>
          <xgmi target="0000:82:00.0" count="1" tclass="0x038000"/>
          <xgmi target="0000:b2:00.0" count="4" tclass="0x038000"/>
        </gpu>
      </pci>
      <pci busid="0000:b4:00.0" class="0x020700" vendor="0x15b3" device="0x101b" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_3" dev="3" speed="200000" port="1" guid="0xbe03" gdr="1"/>
        </nic>
      </pci>
    </pci>
  </cpu>
</system>
